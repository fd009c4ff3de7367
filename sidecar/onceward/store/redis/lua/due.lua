-- Where a record waits for a worker.
--
-- :due:LANE         by due time, the records that are leased, ended or without a scope
-- :line:SCOPELANE   by due time, the other records of one scope
-- :ring:LANE        the scopes that have a line, by the time from which each has its turn
-- :lined:LANE       by due time, the records of all lines. It is only counted.
--
-- A scope that was just served goes to the back of the ring. One that had no line starts ahead, so
-- it need not wait behind a flood.

local HEAD_START_MS = 10000

local function line_of(scope, lane)
  return ':line:' .. scope .. lane
end

local function first_score(set)
  return tonumber(redis.call('ZRANGE', prefix .. set, 0, 0, 'WITHSCORES')[2])
end

local function due_signal(shard, lane, due, claimer)
  return table.concat({digits(shard), due and digits(due) or '', claimer or '', lane}, ' ')
end

local joining, leaving = {}, {} -- By lane and scope: the earliest time that joined, and true.

local function join_line(id, lane, scope, due)
  put_score(line_of(scope, lane), id, due)
  put_score(':lined:' .. lane, id, due)
  joining[lane] = joining[lane] or {}
  joining[lane][scope] = math.min(joining[lane][scope] or due, due)
end

local function leave_line(id, lane, scope)
  put_score(line_of(scope, lane), id, false)
  put_score(':lined:' .. lane, id, false)
  leaving[lane] = leaving[lane] or {}
  leaving[lane][scope] = true
end

-- Call it after `flush`.
local function flush_rings()
  for lane, scopes in pairs(joining) do
    local ring, new, earlier = prefix .. ':ring:' .. lane, {}, {}
    for scope, due in pairs(scopes) do
      local n = #new
      new[n + 1], new[n + 2] = digits(due > now and due or now - HEAD_START_MS), scope
      earlier[n + 1], earlier[n + 2] = digits(math.max(due, now)), scope
    end
    for first = 1, #new, 4000 do
      local last = math.min(first + 3999, #new)
      redis.call('ZADD', ring, 'NX', unpack(new, first, last))
      redis.call('ZADD', ring, 'LT', unpack(earlier, first, last))
    end
  end
  for lane, scopes in pairs(leaving) do
    for scope in pairs(scopes) do
      if not first_score(line_of(scope, lane)) then
        redis.call('ZREM', prefix .. ':ring:' .. lane, scope)
      end
    end
  end
end
