-- Take a permit under every limit, or under none. A rate is kept as the time at which its next
-- permit is due; a concurrency limit as its holders, scored by when each lapses.
--
-- args    {holder, limits = {{name, interval_us, burst, concurrency}…}, hold_ms, hint_ms}
-- result  0, or the wait in ms

if replay then return done(replay[1]) end

local wait_ms, next_due_us, live = 0, {}, '(' .. digits(now)
for i, limit in ipairs(args.limits) do
  local name, interval_us, burst, concurrency = unpack(limit)
  if interval_us > 0 then
    local due_us = math.max(tonumber(redis.call('GET', prefix .. ':rate:' .. name)) or 0, now_us)
    wait_ms = math.max(wait_ms, math.ceil((due_us - now_us - (burst - 1) * interval_us) / 1000))
    next_due_us[i] = due_us + interval_us
  end
  if concurrency > 0 then
    local key = prefix .. ':permits:' .. name
    local own = (tonumber(redis.call('ZSCORE', key, args.holder)) or 0) > now and 1 or 0
    if redis.call('ZCOUNT', key, live, '+inf') - own >= concurrency then
      local first = redis.call('ZRANGE', key, live, '+inf', 'BYSCORE', 'LIMIT', 0, 1, 'WITHSCORES')
      wait_ms = math.max(wait_ms, math.min(first[2] - now, args.hint_ms))
    end
  end
end

if wait_ms == 0 then
  for i, limit in ipairs(args.limits) do
    local name, _, _, concurrency = unpack(limit)
    if next_due_us[i] then
      redis.call('SET', prefix .. ':rate:' .. name, digits(next_due_us[i]),
        'PXAT', digits(math.ceil(next_due_us[i] / 1000)))
    end
    if concurrency > 0 then
      local key = prefix .. ':permits:' .. name
      redis.call('ZREMRANGEBYSCORE', key, '-inf', digits(now))
      redis.call('ZADD', key, digits(now + args.hold_ms), args.holder)
      local last = redis.call('ZRANGE', key, -1, -1, 'WITHSCORES')
      redis.call('PEXPIREAT', key, digits(tonumber(last[2])))
    end
  end
end
if wait_ms == 0 or caller.retry then keep({wait_ms}) end
return done(wait_ms)
