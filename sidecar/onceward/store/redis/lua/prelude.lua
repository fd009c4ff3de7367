-- Runs before every script: reads the shard's meta, refuses a shard that lost data, and finds
-- the kept reply of a call that already ran.
--
-- KEYS[1]  the prefix of the shard's keys. No such key exists, so while a Cluster moves the slot
--          it refuses the whole call, rather than one command in the middle of it.
-- KEYS[2]  the meta: {format, shards, identity, epoch, server, counter, events, last_turn,
--          deleted_version, creating, closed, encrypted}; under `fsync` {unmarked}; with a
--          journal {anchor, diverged}; from a recovery {step, cursor};
--          and from a move {moved, moved_in}
-- ARGV[1]  the caller, see `Shard._caller`
-- ARGV[2]  the script's own arguments. Binary ones follow, since cmsgpack reads none.
--
-- Every script returns {status, now_ms, counter, wrote, result, the anchor's offset, 1 if it could
-- tell which server it ran on}. The status is 'ok', or
--   'lost'        the shard is closed, and the result says why
--   'recovered'   the shard has a newer epoch than the caller knows
--   'journaled'   the store is kept with a journal, and the caller has none
--   'encrypted'   the store is encrypted, and the caller has no key
--   'moved'       `onceward migrate` has fenced it, or has changed its durability
--   'foreign'     the meta is not Onceward's
--   'newer'       the meta has a newer format, which is the result
--   'older'       the shard has yet to be migrated
--   'away'        the caller must first catch up with the journal, and the result is
--                 {the anchor's offset, the server}
--   'superseded'  the caller gave this call up and has made a later one
--
-- An error undoes nothing, so every script checks first and writes last.

local prefix, meta_key = KEYS[1], KEYS[2]
local caller, args = cmsgpack.unpack(ARGV[1]), cmsgpack.unpack(ARGV[2])
local clock = redis.call('TIME')
local now_us = clock[1] * 1000000 + clock[2]
local now = math.floor(now_us / 1000)

local function digits(number)
  return string.format('%d', number)
end

-- `unpack` takes fewer than 8,000 values. An even step keeps pairs together.
local function call_in_parts(command, key, values)
  local replies = {}
  for first = 1, #values, 4000 do
    local last = math.min(first + 3999, #values)
    if key then
      replies[#replies + 1] = redis.call(command, key, unpack(values, first, last))
    else
      replies[#replies + 1] = redis.call(command, unpack(values, first, last))
    end
  end
  return replies
end

local function read_many(command, key, names)
  local parts = call_in_parts(command, key, names)
  local values = parts[1] or {}
  for part = 2, #parts do
    for _, value in ipairs(parts[part]) do values[#values + 1] = value end
  end
  return values
end

-- A signal is only a hint, so failing to send one must not fail a commit.
local function signal(name, names)
  if #names > 0 then redis.pcall('PUBLISH', caller.channels .. name, cmsgpack.pack(names)) end
end

-- A proxy may keep a connection while it moves to another server. Some services keep INFO from
-- scripts, and then the caller asks afterwards.
local info = redis.pcall('INFO', 'server')
local identified = type(info) == 'string'
if identified and not string.find(info, caller.server, 1, true) then
  return redis.error_reply('ERR another server has taken over the connection')
end

local function refuse(status, why, counter)
  return {status, now, counter or 0, 0, why or '', 0, identified and 1 or 0}
end

local token_key = caller.token and prefix .. ':call:' .. caller.token
local found = redis.call('MGET', meta_key, token_key or prefix)
local meta
if found[1] then
  local readable
  readable, meta = pcall(cmsgpack.unpack, found[1])
  if not readable or type(meta) ~= 'table' or type(meta.format) ~= 'number' then
    return refuse('foreign')
  end
  if meta.format > caller.format then return refuse('newer', meta.format) end
  -- A process from before a move to `fsync` must not take the store for a lost one.
  local outdated = meta.moved_in and meta.epoch == 0
    and (caller.journal or (caller.identity and caller.identity ~= meta.identity))
  if (meta.moved or outdated) and not caller.moving then return refuse('moved') end
  if caller.checked then
    local may_read_journaled = caller.journal or caller.moving
    if (meta.epoch or 0) > 0 and not may_read_journaled then return refuse('journaled') end
    if meta.closed then return refuse('lost', meta.closed) end
    if meta.encrypted and not caller.has_key then return refuse('encrypted') end
    if meta.format < caller.oldest_format and not caller.identity then return refuse('older') end
  end
end

local wrote = 0
local function save_meta()
  meta.counter = meta.counter + 1
  redis.call('SET', meta_key, cmsgpack.pack(meta))
  wrote = 1
end

local function close(why)
  meta = meta or {format = caller.format, counter = 0}
  meta.closed = why
  save_meta()
  return refuse('lost', why)
end

local function lacks(server, counter)
  if server == meta.server then return meta.counter < counter end
  return (tonumber(redis.call('HGET', prefix .. ':servers', server)) or 0) < counter
end

-- Why this server's copy of the shard is not to be trusted, if it is not.
local function doubt()
  if meta.server ~= caller.server then
    if caller.journal then return 'its server was restarted or replaced' end
    if caller.promoted then return 'a replica has taken the place of its server' end
  end
  local mark = caller.mark
  if mark and mark[1] == meta.identity and lacks(mark[2], mark[3]) then
    return 'it is an older copy than Kafka knows of'
  end
end

if caller.checked and meta then
  local why = doubt()
  if why then return close(why) end
  -- Note where the last server's history ended. A caller that saw more of it can then tell, however
  -- far other callers have moved the counter since.
  if meta.server ~= caller.server then
    redis.call('HSET', prefix .. ':servers', meta.server, digits(meta.counter))
    meta.server = caller.server
    save_meta()
  end
end

if caller.identity then -- Only `open` and the unchecked scripts come without one.
  if not meta then return close('its data is gone') end
  if meta.identity ~= caller.identity then return close('its data was replaced') end
  if meta.epoch > caller.epoch then return refuse('recovered') end
  if meta.epoch < caller.epoch or lacks(caller.seen_server, caller.seen_counter)
    or meta.format < caller.oldest_format then
    meta.diverged = true -- Callers who had not seen as much may have written to it since.
    return close('it went back to an earlier state')
  end
  -- A caller that was away would miss a copy that was both made and loaded meanwhile. Its writes
  -- and its anchor would then hide the loss from everyone else.
  if caller.in_touch_until and now > caller.in_touch_until then
    return refuse('away', {meta.anchor and meta.anchor[1] or 0, meta.server}, meta.counter)
  end
end

local replay -- What this call kept when it ran before.
if found[2] then
  local number, kept = cmsgpack.unpack(found[2])
  if number > caller.number then return refuse('superseded') end
  if number == caller.number then replay = kept end
end

local function keep(reply)
  redis.call('SET', token_key, cmsgpack.pack(caller.number, reply), 'PX', digits(caller.token_ms))
end

-- Under `fsync`, have the relay put a mark in Kafka for this call's change. It is told only once
-- until it has done so, and not at all if events wake it anyway.
local function needs_mark(has_events)
  if not caller.marks or meta.format < caller.format then return end
  if not (meta.unmarked or has_events) then signal('outbox', {'mark ' .. caller.shard}) end
  meta.unmarked = meta.counter + 1
end

-- WAITAOF covers only what its own connection wrote, so a caller that needs what it read to be
-- durable asks for a write.
local function done(result, changed)
  local anchor = meta and meta.anchor
  if caller.anchor and (not anchor or caller.anchor[1] > anchor[1]) then
    anchor, changed = caller.anchor, true
    meta.anchor = anchor
  end
  if changed or caller.must_write then save_meta() end
  return {'ok', now, meta and meta.counter or 0, wrote, result, anchor and anchor[1] or 0,
    identified and 1 or 0}
end
