-- The oldest commits' events, until there are `limit` events or `bytes` bytes, or more.
--
-- args    {limit, bytes, after}. With `after`, begin past that stream id.
-- result  {id of the last stream entry or '', number of encoded event lists, those lists in pieces,
--         1 if a change has no mark yet, the number of events ever written up to the last of these}

local last, parts, pieces, count, largest = args.after or '', 0, {}, 0, nil
local room, longest = args.bytes, 1
local through = meta and meta.events or 0
while count < args.limit and room > 0 do
  -- Commits differ in size, so guess how many are needed from those read so far.
  local wanted = largest and math.ceil(math.min((args.limit - count) / largest, room / longest))
    or 1
  local entries = redis.call('XRANGE', prefix .. ':outbox', last == '' and '-' or '(' .. last, '+',
    'COUNT', digits(math.min(wanted, 64)))
  if #entries == 0 then break end
  for _, entry in ipairs(entries) do
    if count >= args.limit or room <= 0 then break end
    local _, before, _, size, _, entry_parts, _, events = unpack(entry[2])
    last, parts, pieces[#pieces + 1] = entry[1], parts + entry_parts, events
    count, largest, through = count + size, math.max(largest or 0, size), before + size
    room, longest = room - #events, math.max(longest, #events)
  end
end
local unmarked = caller.marks and meta.unmarked
if count == 0 and not unmarked then caller.must_write = false end -- Nothing needs to be durable.
return done({last, parts, pieces, unmarked and 1 or 0, through})
