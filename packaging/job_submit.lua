-- gpupower's admission: makes every GPU job request a license counted in watts.
--
-- `gpupower admission --script` prints this file with the cluster's settings. Save that as
-- /etc/slurm/job_submit.lua or, beside a script of your own, as /etc/slurm/gpupower.lua with
--
--     dofile("/etc/slurm/gpupower.lua")
--
-- after your functions. They run first, and a job that they reject stays rejected.
--
-- The nodes enforce what a job holds, so a wrong count here slows that job and no other.

-- BEGIN SETTINGS
-- An example: 18 kW for four nodes of eight H100. A limit is in watts for one board.
local settings = {
    license = "gpu_watts",
    license_count = 11600,
    partitions = {
        ["gpu"] = {
            gpus_per_node = 8,
            gpus_per_board = 1,
            minimum_limit = 200,
            board_limit = 700,
            default_profile = "none",
            profile_limits = {
                ["max-q-training"] = 595,
                ["none"] = 700,
            },
        },
    },
}
-- END SETTINGS

local OPTION_PREFIX = "_SLURM_SPANK_OPTION_gpupower_power_profile="
local JOB_PENDING = 0
local GPU_FIELDS = { "tres_per_job", "tres_per_node", "tres_per_task", "tres_per_socket" }

-- Slurm marks an unset number with the two highest values of its 16-bit or 32-bit type.
local function get_count(value)
    local is_unset = value == slurm.NO_VAL16 or value == slurm.NO_VAL16 + 1
    if value and value > 0 and value < slurm.NO_VAL and not is_unset then
        return value
    end
end

-- The GPUs in a list like "gres/gpu:h100:2,gres/nic:1". The prefix is "gres:" up to Slurm 23.02.
local function parse_gpu_count(list)
    local total
    for item in string.gmatch(list or "", "[^,]+") do
        local suffix = item:gsub("^gres[:/]", ""):match("^gpu(.*)$")
        if suffix == "" or suffix and suffix:match("^[:=]") then
            total = (total or 0) + (tonumber(suffix:match("[:=](%d+)$") or "") or 1)
        end
    end
    return total
end

-- The node count that the scheduler will try to allocate.
local function estimate_node_count(job, partition, gpus_per_node)
    local stated = get_count(job.max_nodes) or get_count(job.min_nodes)
    if stated then
        return stated
    end
    local function divide(total, per_node)
        return total and per_node and per_node > 0 and math.ceil(total / per_node) or 1
    end
    local task_count = get_count(job.num_tasks)
    local task_gpus = parse_gpu_count(job.tres_per_task)
    local cpus_per_node = get_count(partition.total_nodes)
        and partition.total_cpus / partition.total_nodes
    return math.max(
        divide(task_count, get_count(job.ntasks_per_node)),
        divide(get_count(job.min_cpus), cpus_per_node),
        divide(parse_gpu_count(job.tres_per_job), gpus_per_node),
        divide(task_count and task_gpus and task_count * task_gpus, gpus_per_node)
    )
end

local function estimate_gpu_count(job, partition, gpus_per_node)
    local node_count = estimate_node_count(job, partition, gpus_per_node)
    -- An exclusive job gets all of its nodes' GPUs, whatever it requests.
    if job.shared == 0 or partition.max_share == 0 then
        return node_count * gpus_per_node
    end
    local task_count = get_count(job.num_tasks) or node_count * (get_count(job.ntasks_per_node) or 1)
    local socket_count = node_count * (get_count(job.sockets_per_node) or 1)
    local tasks_per_gpu = get_count(job.ntasks_per_tres)
    return parse_gpu_count(job.tres_per_job) or math.max(
        (parse_gpu_count(job.tres_per_node) or 0) * node_count,
        (parse_gpu_count(job.tres_per_task) or 0) * task_count,
        (parse_gpu_count(job.tres_per_socket) or 0) * socket_count,
        tasks_per_gpu and math.ceil(task_count / tasks_per_gpu) or 0
    )
end

-- The value of --power-profile. The table is indexed from 0.
local function find_option(job)
    for _, variable in pairs(job.spank_job_env or {}) do
        if variable:sub(1, #OPTION_PREFIX) == OPTION_PREFIX then
            return variable:sub(#OPTION_PREFIX + 1)
        end
    end
end

local function fold_name(text)
    return (text:lower():match("^%s*(.-)%s*$"):gsub("[_ ]", "-"))
end

-- The watts of an item like "450W" or "power_limit=70%", or nil for any other item.
local function parse_power_limit(item, board_limit)
    local key, value = item:match("^(.-)=(.*)$")
    if key and fold_name(key) ~= "power-limit" then
        return nil
    end
    local number, unit = (value or item):lower():match("^%s*([%d.]+)%s*([%a%%]*)%s*$")
    local factors = { [""] = 1, w = 1, watt = 1, watts = 1, kw = 1000, ["%"] = board_limit / 100 }
    return tonumber(number or "") and factors[unit] and tonumber(number) * factors[unit]
end

-- The power limit of each board under `option`, which is nil for a job without one.
local function find_board_limit(option, board)
    local limits = board.profile_limits
    -- The nodes refuse a value over 256 bytes, and patterns would take long over one.
    if not option or #option > 256 then
        return limits[board.default_profile]
    end
    local limit = limits[fold_name(option:match("^[^,]*"))] or limits["none"]
    for item in option:gmatch("[^,]+") do
        limit = math.min(limit, parse_power_limit(item, board.board_limit) or limit)
    end
    return limit
end

-- The watts above the GPUs' minimum limits, in the job's most demanding partition.
local function compute_demand(job, partitions)
    local requested = job.partition and ("," .. job.partition .. ",")
    local demand = 0
    for name, board in pairs(settings.partitions) do
        local partition = partitions[name] or {}
        local is_default = not requested and partition.flag_default == 1
        if is_default or requested and requested:find("," .. name .. ",", 1, true) then
            local board_watts = find_board_limit(find_option(job), board) - board.minimum_limit
            local gpu_count = estimate_gpu_count(job, partition, board.gpus_per_node)
            demand = math.max(demand, gpu_count * math.ceil(board_watts / board.gpus_per_board))
        end
    end
    return demand
end

-- Returns the other licenses in `list`, and its count of gpupower's.
local function split_licenses(list)
    local others, count = {}, 0
    for item in string.gmatch(list or "", "[^,;]+") do
        local name, number = item:match("^([^:=]*)[:=]?(.*)$")
        if name == settings.license then
            count = count + (tonumber(number) or 1)
        else
            others[#others + 1] = item
        end
    end
    return others, count
end

-- Sets the job's licenses to those in `list`, with `demand` in place of any count of gpupower's.
local function set_licenses(job_desc, list, demand)
    local items, previous_count = split_licenses(list)
    if demand == 0 and previous_count == 0 then
        return slurm.SUCCESS
    end
    if list and list:find("|", 1, true) then
        slurm.log_user("%s", "gpupower: a GPU job needs license " .. settings.license
            .. ", which Slurm cannot combine with alternative licenses (a|b)")
        return slurm.ERROR
    end
    -- Slurm would reject a request for more than the cluster has.
    local count = math.min(demand, settings.license_count)
    if count > 0 then
        items[#items + 1] = string.format("%s:%d", settings.license, count)
    end
    job_desc.licenses = table.concat(items, ",")
    return slurm.SUCCESS
end

local function submit_job(job_desc, partitions)
    local demand = compute_demand(job_desc, partitions)
    -- From 23.02 Slurm rejects a heterogeneous job that has a license on a later component.
    if demand > 0 and get_count(job_desc.het_job_offset) then
        slurm.log_user("%s", "gpupower: only the first component of a heterogeneous job can hold license "
            .. settings.license .. ", so this component's GPUs will run at their minimum limit")
        return slurm.SUCCESS
    end
    if demand > settings.license_count then
        slurm.log_user("%s", string.format(
            "gpupower: this job's GPUs can draw %.0f W above their minimum limits and the cluster has %d W, so they will run at lower limits",
            demand, settings.license_count))
    end
    return set_licenses(job_desc, job_desc.licenses, demand)
end

-- The job as it will be after the update, or nil if the update cannot change its demand.
local function merge_update(job_desc, job_record)
    local job = { spank_job_env = job_record.spank_job_env, shared = job_desc.shared }
    local is_changed = job_desc.shared == 0
    for _, field in ipairs({ "partition", (table.unpack or unpack)(GPU_FIELDS) }) do
        job[field] = job_desc[field] or job_record[field]
        is_changed = is_changed or job_desc[field] ~= nil
    end
    for _, field in ipairs({ "min_nodes", "max_nodes", "min_cpus", "num_tasks", "ntasks_per_node" }) do
        job[field] = get_count(job_desc[field]) or job_record[field]
        is_changed = is_changed or get_count(job_desc[field]) ~= nil
    end
    return is_changed and job or nil
end

local function modify_job(job_desc, job_record, partitions, uid)
    local _, held_count = split_licenses(job_record.licenses)
    if uid == 0 and job_desc.licenses then
        return slurm.SUCCESS
    end
    if job_record.job_state % 256 ~= JOB_PENDING then
        -- Slurm lets a user drop a running job's licenses, and then starts the next job.
        if job_desc.licenses and held_count > 0 then
            return slurm.ESLURM_ACCESS_DENIED or slurm.ERROR
        end
        return slurm.SUCCESS
    end
    local job = not get_count(job_record.het_job_offset) and merge_update(job_desc, job_record)
    if not job and not job_desc.licenses then
        return slurm.SUCCESS
    end
    -- A job record shows neither its task count nor whether it is exclusive.
    local is_countable = job and (job.num_tasks or not parse_gpu_count(job.tres_per_task))
    local demand = is_countable and compute_demand(job, partitions) or 0
    local may_be_exclusive = demand == 0 and not (job_desc.tres_per_job or job_desc.tres_per_node)
    return set_licenses(job_desc, job_desc.licenses or job_record.licenses,
        may_be_exclusive and held_count or demand)
end

local function chain_after(site_function, own_function)
    return function(...)
        local result = site_function and site_function(...)
        if type(result) == "number" and result ~= slurm.SUCCESS then
            return result
        end
        return own_function(...)
    end
end

slurm_job_submit = chain_after(slurm_job_submit, submit_job)
slurm_job_modify = chain_after(slurm_job_modify, modify_job)

return slurm.SUCCESS
