-- How a shard stands, whatever that is. It writes nothing.
--
-- result  {denied commands, identity, epoch, shards, why it is closed, 1 if it has a fact, the
--         progress of a recovery, format}

if #denied > 0 then return done({denied, '', 0, 0, '', 0, '', 0}) end
local found_meta = meta or {closed = 'its data is gone'}
local problem = found_meta.closed
if not problem and caller.journal and meta.server ~= caller.server then
  problem = 'its server was restarted or replaced'
end
local used = redis.call('HKEYS', prefix .. ':facts')[1] and 1 or 0
local lease = redis.call('GET', prefix .. ':recovery')
return done({denied, found_meta.identity or '', found_meta.epoch or 0, found_meta.shards or 0,
  problem or '', used, lease and cmsgpack.unpack(lease)[2] or '', found_meta.format or caller.format})
