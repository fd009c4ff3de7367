-- The sizes of indexes.
--
-- args    {indexes}
-- result  a size for each

local sizes = {}
for i, index in ipairs(args.indexes) do
  sizes[i] = redis.call('ZCARD', prefix .. ':index:' .. index)
end
return done(sizes)
