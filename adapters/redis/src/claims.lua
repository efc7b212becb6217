-- Applies one step to each key. ARGV holds an owner or a note for each key, and then four arguments
-- for each run of keys that get the same step: its name, the length of the run, a duration in
-- milliseconds, and the number of abandoned leases that a claim tolerates.
--
-- A key holds "done", or a lease: its owner, followed by "#<n>" if n leases were abandoned before.
-- A lease's key lives for KEPT longer than the lease, so that the next claim can count it.
local REFUSED, OK, DONE, ABANDONED = 0, 1, 2, 3
local KEPT = 86400000

local function holder_of(value)
  local holder, abandoned = string.match(value, '^(.*)#(%d+)$')
  return holder or value, abandoned or 0
end

local function claim(key, owner, expiry, tolerated)
  if redis.call('SET', key, owner, 'NX', 'PX', expiry) then
    return OK
  end
  local value = redis.call('GET', key)
  local holder, abandoned = holder_of(value)
  if value == 'done' then
    return DONE
  elseif holder ~= owner then
    if redis.call('PTTL', key) > KEPT then
      return REFUSED
    elseif abandoned + 1 > tolerated then
      return ABANDONED + abandoned + 1
    end
    value = owner .. '#' .. (abandoned + 1)
  end
  redis.call('SET', key, value, 'PX', expiry)
  return OK
end

local function as_holder(step, key, value, owner, expiry)
  -- A success is worth remembering even if the server has lost the lease.
  local holds = value == owner or value and holder_of(value) == owner or not value and step == 'commit'
  if not holds then
    return REFUSED
  elseif step == 'commit' then
    redis.call('SET', key, 'done', 'PX', expiry)
  elseif step == 'renew' then
    redis.call('PEXPIRE', key, expiry)
  else
    redis.call('DEL', key)
  end
  return OK
end

local function set_note(key, note, millis)
  if note == '' then
    redis.call('DEL', key)
  elseif millis == '0' then
    redis.call('SET', key, note)
  else
    redis.call('SET', key, note, 'PX', millis)
  end
  return OK
end

local answers, first = {}, 1
for run = #KEYS + 1, #ARGV, 4 do
  local step, last, tolerated = ARGV[run], first + ARGV[run + 1] - 1, tonumber(ARGV[run + 3])
  local expiry = string.format('%.0f', ARGV[run + 2] + (step == 'commit' and 0 or KEPT))
  local values = step ~= 'claim' and redis.call('MGET', unpack(KEYS, first, last))
  for i = first, last do
    if step == 'claim' then
      answers[i] = claim(KEYS[i], ARGV[i], expiry, tolerated)
    elseif step == 'note' then
      answers[i] = values[i - first + 1] or REFUSED
    elseif step == 'set_note' then
      answers[i] = set_note(KEYS[i], ARGV[i], ARGV[run + 2])
    else
      answers[i] = as_holder(step, KEYS[i], values[i - first + 1], ARGV[i], expiry)
    end
  end
  first = last + 1
end
return answers
