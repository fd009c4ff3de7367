-- Only the prelude's checks.
--
-- result  0

return done(0)
