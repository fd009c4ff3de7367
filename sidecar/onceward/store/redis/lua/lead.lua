-- Take, extend or (with 0 ms) give up the lease on a duty, or without one on recovering the store.
--
-- args    {duty, holder, lease_ms}, or {progress, holder, lease_ms}
-- result  1 if the holder has it afterwards, else 0

local key = prefix .. (args.duty and ':duty:' .. args.duty or ':recovery')
local lease = redis.call('GET', key)
if lease and (args.duty and lease or cmsgpack.unpack(lease)[1]) ~= args.holder then
  return done(0)
end
if args.lease_ms == 0 then
  redis.call('DEL', key)
  return done(0)
end
lease = args.duty and args.holder or cmsgpack.pack({args.holder, args.progress})
redis.call('SET', key, lease, 'PX', digits(args.lease_ms))
return done(1)
