-- Applies a batch of steps, one for each key. A step is four arguments: its name, the ticket's
-- owner, a duration in milliseconds, and the number of abandoned leases that a claim tolerates.
--
-- A key holds "done", or "<abandoned leases>:<lease's end>:<owner>". A lease's key outlives the
-- lease, so that the next claim can count it as abandoned.
local REFUSED, OK, DONE, ABANDONED = 0, 1, 2, 3
local ABANDONED_KEPT = 86400000

local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)

local function lease(key, abandoned, owner, millis, ...)
  local value = string.format('%d:%.0f:%s', abandoned, now + millis, owner)
  return redis.call('SET', key, value, 'PX', string.format('%.0f', millis + ABANDONED_KEPT), ...)
end

local function apply(key, step, owner, millis, tolerated)
  if step == 'claim' and lease(key, 0, owner, millis, 'NX') then
    return OK
  end
  local value = redis.call('GET', key) or ''
  local abandoned, ends, holder = string.match(value, '^(%d+):(%d+):(.*)$')
  if holder == owner then
    if step == 'commit' then
      redis.call('SET', key, 'done', 'PX', millis)
    elseif step == 'release' then
      redis.call('DEL', key)
    else
      lease(key, abandoned, owner, millis)
    end
    return OK
  elseif step ~= 'claim' then
    return REFUSED
  elseif value == 'done' then
    return DONE
  elseif holder and tonumber(ends) > now then
    return REFUSED
  end
  abandoned = (abandoned or 0) + 1
  if abandoned > tonumber(tolerated) then
    return ABANDONED + abandoned
  end
  lease(key, abandoned, owner, millis)
  return OK
end

local answers = {}
for i, key in ipairs(KEYS) do
  answers[i] = apply(key, ARGV[4 * i - 3], ARGV[4 * i - 2], ARGV[4 * i - 1], ARGV[4 * i])
end
return answers
