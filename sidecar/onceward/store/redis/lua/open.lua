-- Read the shard's meta, or create it. Shard 0 stays `creating` until every other shard exists,
-- so that a shard which is missing later is known to be lost.
--
-- args    {identity, first, create, finish}. Shard 0 (`first`) may have another identity
--         than the one proposed; the others may not.
-- result  {denied commands, identity, epoch, shards, 1 if still creating}

-- A command that is refused in the middle of a script would leave half a change.
local denied, key = {}, prefix .. ':any'
for _, command in ipairs({
  {'GET', key}, {'SET', key, ''}, {'MSET', key, ''}, {'DEL', key}, {'PEXPIREAT', key, '0'},
  {'HGET', key, ''}, {'HMGET', key, ''}, {'HKEYS', key}, {'HSET', key, '', ''}, {'HDEL', key, ''},
  {'ZADD', key, '0', ''}, {'ZREM', key, ''}, {'ZRANGE', key, '0', '0'}, {'ZCARD', key},
  {'ZCOUNT', key, '0', '0'}, {'ZSCORE', key, ''}, {'ZREMRANGEBYSCORE', key, '0', '0'},
  {'XADD', key, '*', '', ''}, {'XRANGE', key, '-', '+'}, {'XTRIM', key, 'MINID', '0'},
  {'PUBLISH', caller.channels .. 'due', ''}, {'SUBSCRIBE', caller.channels .. 'due'}, {'PING'},
}) do
  if not redis.acl_check_cmd(unpack(command)) then denied[#denied + 1] = command[1] end
end
if #denied > 0 then return {'ok', now, 0, 0, {denied, '', 0, 0, 0}} end

if not meta then
  if not args.create then return close('its data is gone') end
  meta = {
    format = caller.format, shards = caller.shards, identity = args.identity, epoch = 0,
    server = caller.server, counter = 0, events = 0, last_turn = 0, creating = args.first or nil,
  }
elseif not args.first and meta.identity ~= args.identity then
  return close('its shards belong to different stores')
end
if args.finish then meta.creating = nil end
return done({denied, meta.identity, meta.epoch, meta.shards, meta.creating and 1 or 0}, true)
