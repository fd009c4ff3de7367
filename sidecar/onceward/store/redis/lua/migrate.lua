-- Move a shard from format 1 to format 2. From then on it refuses a sidecar of format 1.
--
-- Every record, tombstone and index of format 1 is valid in format 2 as it is, so only the meta
-- changes, and an index that format 2 does not keep goes.
--
-- result  0

if not meta then return done(0) end
meta.format = caller.format
redis.call('DEL', prefix .. ':index:braked')
return done(0, true)
