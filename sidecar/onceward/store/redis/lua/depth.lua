-- How much work waits.
--
-- args    {lanes}
-- result  {records due now in each lane, unpublished events, age of the oldest in ms}

local due = {}
for i, lane in ipairs(args.lanes) do
  due[i] = redis.call('ZCOUNT', prefix .. ':due:' .. lane, '-inf', digits(now))
    + redis.call('ZCOUNT', prefix .. ':lined:' .. lane, '-inf', digits(now))
end
local oldest = redis.call('XRANGE', prefix .. ':outbox', '-', '+', 'COUNT', 1)[1]
if not oldest then return done({due, 0, 0}) end
local written_ms, events_before = string.match(oldest[1], '%d+'), oldest[2][2]
return done({due, math.max(meta.events - events_before, 1), math.max(now - written_ms, 0)})
