-- Delete some more of the shard's keys.
--
-- result  '0' once none is left

local page = redis.call('SCAN', meta.cursor, 'MATCH', prefix .. '*', 'COUNT', 5000)
local doomed = {}
for _, key in ipairs(page[2]) do
  if key ~= meta_key and key ~= prefix .. ':recovery' then doomed[#doomed + 1] = key end
end
call_in_parts('UNLINK', nil, doomed)
meta.cursor = page[1]
return done(meta.cursor, true)
