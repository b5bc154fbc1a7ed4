-- Tells a user how their energy budget stands when they submit a job. While joulebook admits jobs under a power cap
-- or gives green starts, it also submits them held, or gives them their licences. It refuses no job.
--
-- Copy it next to slurm.conf, and add JobSubmitPlugins=lua there. If you have a job_submit.lua already, copy the
-- functions above slurm_job_submit into it, and add the lines with pcall. docs/fairshare.md and docs/power.md
-- have the rest.

-- budget_file under [feedback], and submit_file under [admission]. Keep them on a local disk: slurmctld does nothing
-- else while this runs.
local BUDGET_FILE = "/var/lib/joulebook-slurm/budgets"
local SUBMIT_FILE = "/var/lib/joulebook-slurm/admission"

-- Who may change a job's licences for power, besides the user that wrote SUBMIT_FILE.
local TRUSTED_UIDS = { [0] = true }

-- joulebook releases no hold of this script's without it.
local MARK = "joulebook=held"

local function contents(path)
    local file = io.open(path, "r")
    if not file then
        return ""
    end
    local text = file:read("*a")
    file:close()
    return text or ""
end

local function notice(text, user, account)
    local _, last = string.find(text, "\n" .. user .. "\t" .. account .. "\t", 1, true)
    return last and string.match(text, "^[^\n]+", last + 1)
end

local function tell_of_budgets(job)
    local text = contents(BUDGET_FILE)
    -- A file that is no longer kept up says nothing.
    local expires = tonumber(string.match(text, "^joulebook%-budgets 1 (%d+)\n"))
    if not expires or os.time() > expires then
        return
    end
    local account = string.lower(job.account or job.default_account or "")
    local user = job.user_name or ""
    local lines = {}
    lines[#lines + 1] = notice(text, "*", account)
    lines[#lines + 1] = notice(text, user, account) or notice(text, user, "*")
    for _, line in ipairs(lines) do
        slurm.log_user("%s", line)
    end
end

-- Slurm marks a number that was not given with NO_VAL16 or NO_VAL.
local function given(number)
    return number and number > 0 and number ~= slurm.NO_VAL16 and number < slurm.NO_VAL and number or nil
end

local function gpus_in(tres)
    for entry in string.gmatch(tres or "", "[^,]+") do
        if string.match(entry, "^gres[:/]gpu") then
            return tonumber(string.match(entry, "[:=](%d+)$")) or 1
        end
    end
    return 0
end

-- The count of that licence in a list, and the list's other entries.
local function split_licences(list, licence)
    local count, others = 0, {}
    for entry in string.gmatch(list or "", "[^,;]+") do
        local name, number = string.match(entry, "^([^:*]*)[:*]?(.*)$")
        if name == licence then
            count = count + (tonumber(number) or 1)
        else
            others[#others + 1] = entry
        end
    end
    return count, others
end

-- In full use. The next round of feedback replaces it with the job's predicted power.
local function watts_of(job, orders)
    local partition = string.match(job.partition or "*", "^[^,]*")
    local _, last = string.find(orders, "\nrate " .. partition .. " ", 1, true)
    last = last or select(2, string.find(orders, "\nrate * ", 1, true))
    local per_cpu, per_gpu, node_cpus = string.match(orders, "^(%S+) (%S+) (%S+)", last + 1)
    local nodes = given(job.min_nodes) or 1
    local tasks = given(job.num_tasks) or nodes * (given(job.ntasks_per_node) or 1)
    local cpus = math.max(given(job.min_cpus) or 1, tasks * (given(job.cpus_per_task) or 1))
    if job.shared == 0 then
        cpus = math.max(cpus, nodes * tonumber(node_cpus))
    end
    local gpus = math.max(
        gpus_in(job.tres_per_job), nodes * gpus_in(job.tres_per_node), tasks * gpus_in(job.tres_per_task)
    )
    return math.max(math.ceil(cpus * tonumber(per_cpu) + gpus * tonumber(per_gpu)), 1)
end

local function attach_licences(job, orders)
    local licence, total = string.match(orders, "\nlicence (%S+) (%d+) ")
    if licence then
        local _, list = split_licences(job.licenses, licence)
        -- Slurm would reject a job that asks for more than there are.
        list[#list + 1] = string.format("%s:%d", licence, math.min(watts_of(job, orders), tonumber(total)))
        job.licenses = table.concat(list, ",")
    end
end

local function hold_for_admission(job, orders)
    -- Once the file is no longer kept up, nobody would release the job.
    local expires = tonumber(string.match(orders, "^joulebook%-admission 1 (%d+)\n"))
    if not expires or os.time() > expires or job.priority ~= slurm.NO_VAL or (job.admin_comment or "") ~= "" then
        return
    end
    local is_green = string.find(" " .. string.lower(job.comment or ""), "[%s,;]green:")
    if string.find(orders, "\nhold\n", 1, true) or (is_green and string.find(orders, "\ngreen\n", 1, true)) then
        job.priority = 0
        job.admin_comment = MARK
    end
end

local function changes_licences(job, record, modify_uid)
    if job.licenses == nil or TRUSTED_UIDS[modify_uid] then
        return false
    end
    local licence, uid = string.match(contents(SUBMIT_FILE), "\nlicence (%S+) %d+ (%d+)\n")
    if not licence or modify_uid == tonumber(uid) then
        return false
    end
    local count = split_licences(record.licenses, licence)
    if count == split_licences(job.licenses, licence) then
        return false
    end
    slurm.log_user("%s", string.format("The power cap needs %s:%d to stay in this job's licences.", licence, count))
    return true
end

function slurm_job_submit(job, partitions, submit_uid)
    pcall(tell_of_budgets, job)
    local is_read, orders = pcall(contents, SUBMIT_FILE)
    if is_read then
        pcall(attach_licences, job, orders)
        pcall(hold_for_admission, job, orders)
    end
    return slurm.SUCCESS
end

function slurm_job_modify(job, record, partitions, modify_uid)
    local is_checked, changes = pcall(changes_licences, job, record, modify_uid)
    if is_checked and changes then
        return slurm.ESLURM_ACCESS_DENIED
    end
    return slurm.SUCCESS
end

return slurm.SUCCESS
