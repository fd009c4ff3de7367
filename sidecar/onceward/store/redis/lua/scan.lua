-- One page of an index, ordered by score and then by id.
--
-- args    {index, limit, reverse, score, id}. With a score, start just past (score, id).
-- result  {id, score, id, score…}

local key = prefix .. ':index:' .. args.index

-- Below 0 if a stored id comes before the hex one. Lua's own `<` follows the server's locale.
local function compare(id, hex)
  local own = string.format(string.rep('%02x', #id), string.byte(id, 1, #id))
  for at = 1, math.max(#own, #hex) do
    local difference = (string.byte(own, at) or -1) - (string.byte(hex, at) or -1)
    if difference ~= 0 then return difference end
  end
  return 0
end

local start = 0
if args.score then
  -- The position may have left the index, so search for its rank among those of equal score.
  local low = redis.call('ZCOUNT', key, '-inf', '(' .. digits(args.score))
  local high = redis.call('ZCOUNT', key, '-inf', digits(args.score))
  while low < high do
    local middle = math.floor((low + high) / 2)
    local order = compare(redis.call('ZRANGE', key, digits(middle), digits(middle))[1], args.id)
    if order < 0 or (order == 0 and not args.reverse) then
      low = middle + 1
    else
      high = middle
    end
  end
  start = args.reverse and redis.call('ZCARD', key) - low or low
end

local first, last = digits(start), digits(start + args.limit - 1)
if args.reverse then return done(redis.call('ZRANGE', key, first, last, 'REV', 'WITHSCORES')) end
return done(redis.call('ZRANGE', key, first, last, 'WITHSCORES'))
