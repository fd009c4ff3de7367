-- Put records, facts and unpublished events back into a shard that was cleared.
--
-- args     {rows = {{lane, due, indexes, queue, turn, scope, parts}…}, facts = {name…}, events, reopen}
-- ARGV[3]  the records' ids, joined
-- ARGV[4]  the encoded list of `events` events
-- ARGV[5…] each record's value, then each stored fact, then each record's parts
-- result   '0'

local ids, queued = split_ids(ARGV[3]), {}
local next_part = 5 + #ids + #args.facts
for i, id in ipairs(ids) do
  local lane, due, indexes, queue, turn, scope, parts = unpack(args.rows[i])
  put(id, {}, ARGV[4 + i])
  put_parts(id, parts, next_part)
  next_part = next_part + #parts
  if due and scope ~= '' then
    join_line(id, lane, scope, due)
  elseif due then
    put_score(':due:' .. lane, id, due)
  end
  for _, entry in ipairs(indexes) do put_score(':index:' .. entry[1], id, entry[2]) end
  if queue ~= '' then
    put_score(':queue:' .. queue, id .. lane, turn)
    local n = #queued
    queued[n + 1], queued[n + 2] = id, queue
  end
  meta.last_turn = math.max(meta.last_turn, turn)
end
flush()
flush_rings()
call_in_parts('HSET', prefix .. ':queued', queued)
for i, name in ipairs(args.facts) do
  redis.call('HSET', prefix .. ':facts', name, ARGV[4 + #ids + i])
end
if args.events > 0 then
  redis.call('XADD', prefix .. ':outbox', '*', 'before', digits(meta.events),
    'size', digits(args.events), 'parts', '1', 'events', ARGV[4])
  meta.events = meta.events + args.events
end
if args.reopen then
  meta.closed = nil
  for _, name in ipairs({'due', 'changed', 'outbox', 'facts'}) do
    redis.pcall('PUBLISH', caller.channels .. name, cmsgpack.pack({}))
  end
end
return done(meta.cursor, true)
