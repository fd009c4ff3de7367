-- Give a permit back.
--
-- args    {holder, names}: the concurrency limits that it was taken under
-- result  0

for _, name in ipairs(args.names) do
  redis.call('ZREM', prefix .. ':permits:' .. name, args.holder)
end
return done(0)
