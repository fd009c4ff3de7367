-- Read records.
--
-- ARGV[3]  their ids, joined
-- result   for each, its value or nil

return done(read_values(split_ids(ARGV[3])))
