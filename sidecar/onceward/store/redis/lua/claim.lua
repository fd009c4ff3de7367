-- Lease the earliest due records of each lane.
--
-- args    {lanes = {{lane, count}…}, lease_ms}
-- result  {ids joined, their values, when the earliest record in these lanes is next due or nil}

if replay then
  -- A record whose lease has since been revoked is no longer the caller's.
  local ids, values = {}, {}
  for i, value in ipairs(read_values(replay.ids)) do
    if parse(value).fence == replay.fences[i] then
      ids[#ids + 1], values[#values + 1] = replay.ids[i], value
    end
  end
  return done({table.concat(ids), values, replay.next_due})
end

local lease_until, next_due = now + args.lease_ms, false
local due_ids, sets = {}, {}
for _, wanted in ipairs(args.lanes) do
  local set, count = ':due:' .. wanted[1], wanted[2]
  local earliest = redis.call('ZRANGE', prefix .. set, 0, digits(count), 'WITHSCORES')
  for n = 1, #earliest / 2 do
    local due = tonumber(earliest[2 * n])
    if n > count or due > now then
      next_due = math.min(next_due or due, due)
      break
    end
    due_ids[#due_ids + 1], sets[#sets + 1] = earliest[2 * n - 1], set
    next_due = math.min(next_due or lease_until, lease_until)
  end
end

local ids, values, fences = {}, {}, {}
for i, value in ipairs(read_values(due_ids)) do
  local id, record = due_ids[i], parse(value)
  if value and not record.tombstone then
    record.version, record.fence = record.version + 1, record.fence + 1
    record.lease_until = lease_until
    put(id, record, restamped(record))
    put_score(sets[i], id, lease_until)
    ids[#ids + 1], values[#values + 1], fences[#fences + 1] = id, record.value, record.fence
  else -- Deleted by hand. It must not block its lane.
    put_score(sets[i], id, false)
  end
end

local changes = flush()
if not changes then caller.must_write = false end -- Nothing needs to be durable.
-- An idle claim writes nothing, unless its first try may yet arrive.
if changes or caller.retry then keep({ids = ids, fences = fences, next_due = next_due}) end
return done({table.concat(ids), values, next_due}, changes)
