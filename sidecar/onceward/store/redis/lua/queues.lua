-- For `commit`: the queues of ordered actions, as they stand part way through a batch.
--
-- A queue is a sorted set of id .. lane, scored by turn. The hash `queued` names the queue of each
-- id that is in one.

local queues, queue_of = {}, {} -- In queue_of, false removes.

local function open_queue(name)
  queues[name] = queues[name] or {set = ':queue:' .. name, rank = 0, joined = {}, left = {}}
  return queues[name]
end

-- The first member that has not left: a stored one, or else one that joined in this batch.
local function head_of(queue)
  while not queue.drained do
    local rank = digits(queue.rank)
    queue.first = queue.first or redis.call('ZRANGE', prefix .. queue.set, rank, rank)[1]
    if not queue.first then
      queue.drained = true
    elseif queue.left[queue.first] then
      queue.first, queue.rank = nil, queue.rank + 1
    else
      return queue.first
    end
  end
  for _, member in ipairs(queue.joined) do
    if not queue.left[member] then return member end
  end
end

local function join(name, id, lane, record)
  local queue = open_queue(name)
  meta.last_turn = math.max(meta.last_turn + 1, now_us)
  record.turn, record.queued, record.waiting = meta.last_turn, true, head_of(queue) ~= nil
  queue.joined[#queue.joined + 1] = id .. lane
  queue_of[id] = name
  put_score(queue.set, id .. lane, record.turn)
end

-- Returns the id and lane of the queue's head afterwards, if it has one.
local function leave(id, lane, record)
  local queue = open_queue(queue_of[id] or redis.call('HGET', prefix .. ':queued', id))
  record.queued, record.waiting = false, false
  queue.left[id .. lane] = true
  queue_of[id] = false
  put_score(queue.set, id .. lane, false)
  local head = head_of(queue)
  if head then return string.sub(head, 1, ID_BYTES), string.sub(head, ID_BYTES + 1) end
end

local function flush_queues()
  local sets, deletes = {}, {}
  for id, name in pairs(queue_of) do
    if name then
      local n = #sets
      sets[n + 1], sets[n + 2] = id, name
    else
      deletes[#deletes + 1] = id
    end
  end
  call_in_parts('HSET', prefix .. ':queued', sets)
  call_in_parts('HDEL', prefix .. ':queued', deletes)
end
