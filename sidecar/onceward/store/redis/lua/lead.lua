-- Take, extend or (with 0 ms) give up the lease on a duty.
--
-- args    {duty, holder, lease_ms}
-- result  1 if the holder has it afterwards, else 0

local key = prefix .. ':duty:' .. args.duty
local holder = redis.call('GET', key)
if holder and holder ~= args.holder then return done(0) end
if args.lease_ms == 0 then
  redis.call('DEL', key)
  return done(0)
end
redis.call('SET', key, args.holder, 'PX', digits(args.lease_ms))
return done(1)
