-- How the scores of some indexes are spread.
--
-- args    {indexes, edges}
-- result  for each edge but the last, the entries from it up to below the next

local sizes = {}
for i = 1, #args.edges - 1 do
  local low, high = digits(args.edges[i]), '(' .. digits(args.edges[i + 1])
  sizes[i] = 0
  for _, index in ipairs(args.indexes) do
    sizes[i] = sizes[i] + redis.call('ZCOUNT', prefix .. ':index:' .. index, low, high)
  end
end
return done(sizes)
