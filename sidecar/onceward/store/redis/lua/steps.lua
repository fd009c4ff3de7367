-- For the scripts of a recovery. Its calls to a shard are numbered, and each runs only right after
-- the one before it. So a repeat does nothing, and a loss or a later recovery stops this one.
--
-- args  {identity, epoch, step}

local ours = meta and meta.identity == args.identity
if args.step == 1 and not (ours and meta.epoch >= args.epoch) then
  meta = {
    format = caller.format, shards = caller.shards, identity = args.identity, epoch = args.epoch,
    server = caller.server, counter = 0, events = 0, last_turn = 0,
    closed = 'it is being recovered', step = 0, cursor = '0',
  }
elseif not ours or meta.epoch ~= args.epoch or meta.server ~= caller.server then
  return refuse('lost', 'it was lost again, or a later recovery has begun')
end
if meta.step == args.step then return done(meta.cursor) end
if meta.step ~= args.step - 1 then return refuse('lost', 'it lost a part of its recovery') end
meta.step = args.step
