-- Simulated jobs and their transactions. The caller sets @first_id, @job_count, @period_start,
-- @period_seconds, @auto_share, @array_id (0 for single jobs) and @modify_job_action, and replaces
-- the size of the sequence table. IDs must be higher than those already stored. It prints the joules last.
--
-- Outside an array, one job in ten has no GPU and one in a hundred has no record. One in twenty
-- was preempted and has its record in the transaction log only; one in a thousand has it nowhere.
set names utf8mb4, sql_mode = '';
create or replace function draw(salt char(1), id bigint) returns double deterministic
  return conv(left(md5(concat(salt, id)), 8), 16, 10) / 4294967296;

create or replace temporary table drawn as
select id, concat('user', lpad(if(@array_id, 0, floor(60 * pow(draw('u', id), 2))), 2, '0')) user_name,
  cast(pow(2, floor(6 * pow(draw('s', id), 4))) as unsigned) gpus,
  -- Weekends are quieter.
  cast(60 + if(dayofweek(from_unixtime(ended)) in (1, 7), 43200, 86400) * pow(draw('t', id), 4) as unsigned) seconds,
  cast(if(draw('a', id) < @auto_share, 1, 2 + floor(4 * pow(draw('k', id), 3))) as unsigned) kind,
  0.6 + 0.38 * draw('l', id) gpu_load, ended,
  @array_id or id % 10 != 0 has_gpus,
  not @array_id and id % 20 = 3 is_preempted,
  @array_id or (id % 10 != 0 and id % 100 != 1 and id % 1000 != 3) has_record
from (select cast(@first_id + seq - 1 as unsigned) id,
  cast(@period_start + @period_seconds * (seq - 1) div @job_count as unsigned) ended from seq_1_to_ROW_COUNT) ids;

create or replace temporary table jobs as
select *, watts * gpus * seconds energy_j, cast(watts * gpus * seconds * 0.3 * (1.4 - gpu_load) as signed) saved_j
from (select *, (gpus + 7) div 8 nodes, if(gpu_load < 0.63, gpus div 2, 0) idle_gpus,
  elt(kind, 'auto', 'none', 'MAX-Q-Training', 'MAX-Q-Inference', 'MAX-P-Training') profile,
  elt(kind, 700, 700, 595, 700, 700) limit_w,
  cast(gpu_load * elt(kind, 590, 700, 595, 480, 700) as unsigned) watts from drawn) derived;

create or replace function format_nodes(nodes int, node_text text) returns text deterministic
  return concat(' node=index:0', node_text, if(nodes > 1, concat(' node=index:1', node_text), ''),
    if(nodes > 2, concat(' node=index:2', node_text, ' node=index:3', node_text), ''));

insert into sandbox_job_table (job_db_inx, id_job, id_array_job, id_array_task, het_job_offset, job_name,
  id_user, id_assoc, id_qos, account, `partition`, nodelist, nodes_alloc, state, time_submit,
  time_eligible, time_start, time_end, tres_alloc, admin_comment, system_comment)
select id, id, @array_id, if(@array_id, id - @first_id, 4294967294), 4294967294,
  concat(elt(1 + id % 7 % 5, 'pretrain', 'sweep', 'serve', 'relax', 'finetune'), '-', id % 97),
  5000 + right(user_name, 2), id_assoc, 1, acct, if(id % 4, 'gpu', 'night'),
  if(nodes > 1, concat('n[1-', nodes, ']'), 'n1'), nodes, if(is_preempted, 8, 3),
  submitted, submitted, ended - seconds, ended,
  concat('1=8,2=64000,4=', nodes, if(has_gpus, concat(',1001=', gpus), '')),
  if(has_record and not is_preempted, total, null),
  if(has_record, concat(if(is_preempted, 'gpupower-log/1', total), detail), null)
from (select *, if(@array_id, @period_start - 86500, ended - seconds - id % 3) submitted,
  concat('gpupower/1 profile=', profile, ' energy_j=', energy_j, ' kwh=', round(energy_j / 3.6e6, 2),
    ' avg_w=', watts, ' gpus=', gpus, ' nodes=', nodes, '/', nodes, ' limit_w=', limit_w, ' status=ok',
    if(idle_gpus, concat(' idle_gpus=', idle_gpus), ''),
    if(kind = 1, concat(' saved_j=', saved_j, ' saved_ci_j=', saved_j * 9 div 10, '/', saved_j * 11 div 10,
      ' slowdown_pct=2.6 slowdown_ci_pct=2.3/2.9 max_slowdown_pct=3 tuned_clock_mhz=1410'), ''),
    ' gpu_ms=', gpus * seconds * 1000, ' model=NVIDIA_H100_80GB_HBM3') total,
  concat(' detail=', id, format_nodes(nodes, concat(',ms:', seconds * 1000, ',profile:', profile,
    repeat(concat(' gpu=id:0,mj:', watts * seconds * 1000, ',limit_w:', limit_w, ',cap:0,heat:0,brake:0,c:61'),
      least(gpus, 8))))) detail
  from jobs) texts
straight_join sandbox_assoc_table on user = user_name;

insert into txn_table (timestamp, action, name, actor, cluster, info)
select time_end + 2, @modify_job_action, concat('job_db_inx=', job_db_inx), 'root', 'sandbox',
  if(state = 8, concat('extra=', quote(system_comment)),
    concat('admin_comment=', quote(admin_comment), ', system_comment=', quote(system_comment)))
from sandbox_job_table where job_db_inx >= @first_id and system_comment is not null order by job_db_inx;
update sandbox_job_table set system_comment = null where job_db_inx >= @first_id and state = 8;

analyze table sandbox_job_table, txn_table;
select sum(energy_j) from jobs where has_record;
