-- Read records.
--
-- ARGV[3]  their ids, joined
-- result   for each, its value with its parts, or nil

local ids = split_ids(ARGV[3])
local values = read_values(ids)
for i, value in ipairs(values) do values[i] = with_parts(ids[i], value) end
return done(values)
