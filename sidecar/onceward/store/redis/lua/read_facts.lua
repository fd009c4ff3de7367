-- Read facts by name, or all whose names start so. A stored fact is its version in eight bytes,
-- then its value.
--
-- args    {names} or {start}
-- result  {names, for each the stored fact or nil}

local key, names = prefix .. ':facts', args.names or {}
if args.start then
  for _, name in ipairs(redis.call('HKEYS', key)) do
    if string.sub(name, 1, #args.start) == args.start then names[#names + 1] = name end
  end
end
return done({names, read_many('HMGET', key, names)})
