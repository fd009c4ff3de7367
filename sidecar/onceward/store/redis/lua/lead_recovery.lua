-- Take, extend or (with 0 ms) give up the lease on recovering the store.
--
-- args    {holder, progress, lease_ms}
-- result  1 if the holder has it afterwards, else 0

local key = prefix .. ':recovery'
local lease = redis.call('GET', key)
if lease and cmsgpack.unpack(lease)[1] ~= args.holder then return done(0) end
if args.lease_ms == 0 then
  redis.call('DEL', key)
  return done(0)
end
redis.call('SET', key, cmsgpack.pack({args.holder, args.progress}), 'PX', digits(args.lease_ms))
return done(1)
