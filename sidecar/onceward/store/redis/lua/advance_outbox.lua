-- Drop published events.
--
-- args    {keep_from}: the lowest stream id that stays
-- result  the number of commits dropped

return done(redis.call('XTRIM', prefix .. ':outbox', 'MINID', args.keep_from))
