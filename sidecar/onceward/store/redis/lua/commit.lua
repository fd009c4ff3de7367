-- Apply a batch of writes in order, each whole or not at all. Each is followed by its descendants.
--
-- args     {shard, terms, rows, told, descendants, parts}, from `records.commit_arguments`
--   terms        the distinct values of the fields that writes share
--   rows         for each write, five values: the expected epoch, version and fence, the number
--                of its terms, and its scope
--   told         by position: {bytes of its events, events, receipts, the id to signal}
--   descendants  by position: how many follow it
--   parts        by position: {any, new, first, dropped}
--   entry        a wish for the id of the outbox's new entry, if any
-- ARGV[3]  the ids of the writes, joined
-- ARGV[4]  their events, joined
-- ARGV[5…] the body of each; then the new parts of all
-- result   {headers, refused, entry}: the joined header that each top-level write produced; for
--          each refused one {position, verdict, current value}; and unless this is a replay, the
--          new entry's {id, number of events ever written before it, and with it}

local ROW, EPOCH, VERSION, FENCE, TERMS, SCOPE = 5, -4, -3, -2, -1, 0
local BYTES, EVENTS, RECEIPTS, CHANGED = 1, 2, 3, 4
local TAKE, TO_TOMBSTONE = 1, 1

local ids, rows, told, descendants = split_ids(ARGV[3]), args.rows, args.told, args.descendants
local records, fact_versions, earliest_due = {}, {}, {}
local applied, changed = {}, {}
for i, value in ipairs(read_values(ids)) do records[ids[i]] = parse(value) end

local function answer(headers, refusals, changes, entry)
  local refused = {}
  for n, refusal in ipairs(refusals) do
    local id = ids[refusal[3]]
    refused[n] = {refusal[1], refusal[2], with_parts(id, records[id].value)}
  end
  return done({headers, refused, entry or false}, changes)
end

if replay then return answer(replay[1], replay[2]) end

local function fact_version(name)
  if not fact_versions[name] then
    local fact = redis.call('HGET', prefix .. ':facts', name)
    fact_versions[name] = fact and struct.unpack('>I8', fact) or 0
  end
  return fact_versions[name]
end

for _, terms in ipairs(args.terms) do
  for _, fact in ipairs(terms.facts or {}) do
    if fact_version(fact[1]) ~= fact[2] then terms.fact_changed = true end
  end
end

local function objection(i, record)
  local row = ROW * i
  local write = args.terms[rows[row + TERMS]]
  if rows[row + VERSION] ~= record.version then return 'stale' end
  if record.version > 0
    and (rows[row + EPOCH] ~= record.epoch or rows[row + FENCE] ~= record.fence) then
    return 'stale'
  end
  if record.tombstone then return 'terminal' end
  if write.needs_lease and not is_leased(record) then return 'no_lease' end
  if write.not_after_ms and now > write.not_after_ms then return 'late' end
  if write.fact_changed then return 'fact_changed' end
  if write.intake and caller.full then return 'full' end
  if record.terminal ~= 0 and record.terminal ~= write.terminal then return 'terminal' end
  if write.retire and write.terminal == 0 then return 'terminal' end
  if told[i] and record.receipts + told[i][RECEIPTS] > 1 then return 'second_receipt' end
  local active = record.release
  if active ~= 0 and active ~= write.release and active ~= write.closes_release then
    return 'second_release'
  end
end

local function fall_due(id, lane, due, scope)
  put_score(':due:' .. lane, id, not scope and due)
  if not due then return end
  if scope then join_line(id, lane, scope, due) end
  earliest_due[lane] = math.min(earliest_due[lane] or due, due)
end

local function change_parts(id, record, changes)
  record.parts = changes and changes.any
  if not changes then return end
  call_in_parts('HDEL', parts_key(id), changes.dropped)
  put_parts(id, changes.new, 5 + #ids + changes.first)
end

local function promote(id, lane)
  local record = records[id] or parse(redis.call('GET', record_key(id)))
  records[id] = record
  if not record.waiting then return end
  record.waiting, record.version = false, record.version + 1
  put(id, record, restamped(record))
  if not is_leased(record) then fall_due(id, lane, now) end
end

local function replace(id, write, scope, record, body)
  if write.lease == TAKE then
    record.fence, record.lease_until = record.fence + 1, now + write.lease_ms
    put_score(':due:' .. write.lane, id, record.lease_until)
  elseif write.lease or not is_leased(record) then -- It is nil for KEEP.
    if record.lease_until ~= 0 then record.fence, record.lease_until = record.fence + 1, 0 end
    fall_due(id, write.lane, write.due_ms or false, write.terminal == 0 and scope)
  end
  if record.version == 0 then record.version = meta.deleted_version or 0 end
  record.epoch, record.version = meta.epoch, record.version + 1
  record.terminal, record.release = write.terminal, write.release or 0
  local stamped = header(record)
  put(id, record, stamped .. body)
  return stamped
end

local function retire(id, write, body)
  local value = write.retire == TO_TOMBSTONE and string.char(TOMBSTONE) .. body
  if not value then
    meta.deleted_version = math.max(meta.deleted_version or 0, records[id].version)
  end
  records[id] = parse(value)
  put(id, records[id], value)
  put_score(':due:' .. write.lane, id, false)
  return header(records[id])
end

local function apply(i)
  local id, write, body = ids[i], args.terms[rows[ROW * i + TERMS]], ARGV[4 + i]
  local scope = rows[ROW * i + SCOPE] ~= '' and rows[ROW * i + SCOPE]
  local record, head, head_lane = records[id], nil, nil
  if record.version == 0 and write.queue then join(write.queue, id, write.lane, record) end
  if record.queued and write.terminal ~= 0 then
    head, head_lane = leave(id, write.lane, record)
  end
  if scope and record.version > 0 and record.terminal == 0 and record.lease_until == 0 then
    leave_line(id, write.lane, scope)
  end
  change_parts(id, record, args.parts[i])
  if told[i] then
    record.receipts = record.receipts + told[i][RECEIPTS]
    applied[i], changed[#changed + 1] = true, told[i][CHANGED]
  end
  local stamped = write.retire and retire(id, write, body)
    or replace(id, write, scope, record, body)
  if head then promote(head, head_lane) end
  if write.index_remove then
    for _, name in ipairs(write.index_remove) do put_score(':index:' .. name, id, false) end
  end
  if write.index_add then
    for _, entry in ipairs(write.index_add) do put_score(':index:' .. entry[1], id, entry[2]) end
  end
  local child = i + 1
  while child <= i + (descendants[i] or 0) do
    if records[ids[child]].version == 0 then apply(child) end
    child = child + 1 + (descendants[child] or 0)
  end
  return stamped
end

-- The events of the applied writes, how many they are, and of how many writes.
local function applied_events()
  local pieces, from, to, count, writes = {}, 1, 0, 0, 0
  for i = 1, #ids do
    if applied[i] then
      to, count, writes = to + told[i][BYTES], count + told[i][EVENTS], writes + 1
    elseif told[i] then
      pieces[#pieces + 1] = string.sub(ARGV[4], from, to)
      to = to + told[i][BYTES]
      from = to + 1
    end
  end
  if from == 1 then return ARGV[4], count, writes end
  return table.concat(pieces) .. string.sub(ARGV[4], from), count, writes
end

local headers, refusals, i = {}, {}, 1
while i <= #ids do
  local record = records[ids[i]]
  local verdict = objection(i, record)
  if verdict then refusals[#refusals + 1] = {#headers, verdict, i} end
  headers[#headers + 1] = verdict and header(record) or apply(i)
  i = i + 1 + (descendants[i] or 0)
end
headers = table.concat(headers)

local changes = flush()
flush_queues()
flush_rings()
local events, event_count, telling = applied_events()
local entry
if event_count > 0 then
  local fields = {'before', digits(meta.events), 'size', digits(event_count),
    'parts', digits(telling), 'events', events}
  local timely = args.entry and math.abs(now - string.match(args.entry, '%d+')) < 100
  local id = timely and redis.pcall('XADD', prefix .. ':outbox', args.entry, unpack(fields))
  if type(id) ~= 'string' then id = redis.call('XADD', prefix .. ':outbox', '*', unpack(fields)) end
  entry = {id, meta.events, meta.events + event_count}
  meta.events = meta.events + event_count
  signal('outbox', {digits(args.shard)})
end
local due = {}
for lane, at in pairs(earliest_due) do due[#due + 1] = due_signal(args.shard, lane, at) end
signal('due', due)
signal('changed', changed)
if changes then needs_mark(event_count > 0) end
keep({headers, refusals})
return answer(headers, refusals, changes, entry)
