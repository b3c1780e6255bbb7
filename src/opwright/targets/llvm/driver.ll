; The driver: one native call walks a program's table of steps, with a team of threads.
;
; The leader opens a step by publishing a ticket. Each member starts on its own share of the
; tasks, so that it meets the same rows in step after step, and then takes what the others have
; left. No step waits for a member that never arrived. `team.py` and `program.py` fill these in.

%Step = type {
  ptr,  ; 0 kernel, or null for a loop, whose iterations are the rows
  ptr,  ; 1 its arguments, or the %Loop
  i64,  ; 2 tasks
  i64,  ; 3 rows in a group; no task spans two groups
  i64,  ; 4 rows in a chunk
  i64,  ; 5 chunks in a group
  i64,  ; 6 blocks of columns
  i64,  ; 7 columns in a block
  i64,  ; 8 columns
  i64,  ; 9 whether the step is worth sharing
  i64   ; 10 the work in one task
}

%Loop = type {
  ptr,  ; 0 the body's steps
  i64,  ; 1 how many there are
  i64,  ; 2 the body's bases
  ptr,  ; 3 for each, the number of an outer base and an offset from it
  i64,  ; 4 axes
  ptr,  ; 5 for each, last first: its length, then how far each base moves along it
  i64,  ; 6 where the body's arena lies in scratch memory, or -1 if its base is given
  i64   ; 7 the base of a byte that says whether to run an iteration, or 0 to run all
}

%Job = type {
  ptr,      ; 0 steps
  i64,      ; 1 the first one to run
  i64,      ; 2 how many there are
  ptr,      ; 3 scratch memory
  i64,      ; 4 bytes of it for each member
  i64,      ; 5 members
  i64,      ; 6 the first step that a signal may no longer stop
  ptr,      ; 7 a word in which to say whether it reached its end
  [0 x ptr] ; 8 bases
}

%Call = type {
  ptr,  ; 0 the %Team
  ptr,  ; 1 GOMP_parallel, or null for threads of our own
  ptr,  ; 2 omp_get_thread_num
  %Job  ; 3
}

; Now and then, the leader lets Python handle its signals. Everyone else has a null one.
%Watch = type {
  i64,  ; 0 the work left until the next time
  ptr   ; 1 the leader's Python thread
}

; Every word that threads write has a cache line to itself.
%Line = type { i64, [7 x i64] }
%Team = type {
  %Line,      ; 0 the open step's ticket, or zero
  %Line,      ; 1 helpers inside a step
  %Line,      ; 2 whether a job is running
  ptr,        ; 3 the job
  ptr,        ; 4 the open step
  i64,        ; 5 the last ticket
  i64,        ; 6 the step at which the job stopped
  ptr,        ; 7 omp_get_thread_num
  ptr,        ; 8 the open step's bases
  i64,        ; 9 the leader's floating-point mode
  ptr,        ; 10 the leader's %Watch
  [0 x %Line] ; 11 for each member's share, the next task
}

declare i32 @$give_way()
declare $clock_declaration
declare ptr @PyEval_SaveThread()
declare void @PyEval_RestoreThread(ptr)
declare i32 @PyErr_CheckSignals()
declare ptr @PyErr_Occurred()
declare ptr @PyBytes_AsString(ptr)
declare ptr @PyLong_FromLongLong(i64)
declare i64 @llvm.umin.i64(i64, i64)

define internal void @relax(i64 %spins) nounwind {
  $pause
  %phase = and i64 %spins, 255
  %patient = icmp ne i64 %phase, 255
  br i1 %patient, label %done, label %yield
yield:
  call i32 @$give_way()
  br label %done
done:
  ret void
}

; Each thread has its own switch for flushing subnormals to zero, and other libraries set it.
; Helpers borrow the leader's, or a result would depend on who took the task.
define internal i64 @float_mode() nounwind {
  $read_mode
  ret i64 %mode
}

define internal void @set_float_mode(i64 %mode) nounwind {
  $write_mode
  ret void
}

define internal i1 @healthy(ptr %bases) nounwind {
  %status = load ptr, ptr %bases
  %both_words = load volatile i128, ptr %status, align 8
  %healthy = icmp eq i128 %both_words, 0
  ret i1 %healthy
}

define internal void @report_exception(ptr %bases) nounwind {
  %status = load ptr, ptr %bases
  %failed_check.at = getelementptr i64, ptr %status, i64 1
  store volatile i64 -1, ptr %failed_check.at
  ret void
}

; Says whether to go on. What a handler raises waits in the Python thread until `run` returns.
define internal i1 @handle_signals(ptr %watch, ptr %bases) nounwind {
  %healthy = call i1 @healthy(ptr %bases)
  br i1 %healthy, label %ask, label %stop
ask:
  store i64 $work_between_signals, ptr %watch
  %thread.at = getelementptr %Watch, ptr %watch, i64 0, i32 1
  %thread = load ptr, ptr %thread.at
  call void @PyEval_RestoreThread(ptr %thread)
  %outcome = call i32 @PyErr_CheckSignals()
  call ptr @PyEval_SaveThread()
  %raised = icmp ne i32 %outcome, 0
  br i1 %raised, label %report, label %onward
onward:
  ret i1 true
report:
  call void @report_exception(ptr %bases)
  br label %stop
stop:
  ret i1 false
}

; `team` is null unless the caller is the leader, and the others are free to help.
define internal void @run_task(ptr %team, ptr %watch, ptr %bases, ptr %scratch, ptr %step,
                               i64 %task) nounwind {
  %s = load %Step, ptr %step
  %kernel = extractvalue %Step %s, 0
  %args = extractvalue %Step %s, 1
  %group_rows = extractvalue %Step %s, 3
  %chunk_rows = extractvalue %Step %s, 4
  %chunks = extractvalue %Step %s, 5
  %blocks = extractvalue %Step %s, 6
  %block_columns = extractvalue %Step %s, 7
  %columns = extractvalue %Step %s, 8
  %work = extractvalue %Step %s, 10

  %chunk = udiv i64 %task, %blocks
  %group = udiv i64 %chunk, %chunks
  %chunk_in_group = urem i64 %chunk, %chunks
  %group_start = mul i64 %group, %group_rows
  %group_end = add i64 %group_start, %group_rows
  %row_in_group = mul i64 %chunk_in_group, %chunk_rows
  %first_row = add i64 %group_start, %row_in_group
  %chunk_end = add i64 %first_row, %chunk_rows
  %end_row = call i64 @llvm.umin.i64(i64 %chunk_end, i64 %group_end)
  %block = urem i64 %task, %blocks
  %first_column = mul i64 %block, %block_columns
  %block_end = add i64 %first_column, %block_columns
  %end_column = call i64 @llvm.umin.i64(i64 %block_end, i64 %columns)

  %is_loop = icmp eq ptr %kernel, null
  br i1 %is_loop, label %loop, label %kernel_step
loop:
  call void @run_loop(ptr %team, ptr %watch, ptr %bases, ptr %scratch, ptr %args, i64 %first_row,
                      i64 %end_row)
  ret void
kernel_step:
  %unwatched = icmp eq ptr %watch, null
  br i1 %unwatched, label %tile, label %count
count:
  %before = load i64, ptr %watch
  %left = sub i64 %before, %work
  store i64 %left, ptr %watch
  %due = icmp sle i64 %left, 0
  br i1 %due, label %ask, label %tile
ask:
  %onward = call i1 @handle_signals(ptr %watch, ptr %bases)
  br i1 %onward, label %tile, label %done
tile:
  call void %kernel(ptr %args, ptr %bases, ptr %scratch, i64 %chunk, i64 %first_row, i64 %end_row,
                    i64 %first_column, i64 %end_column, ptr null, i64 0)
  br label %done
done:
  ret void
}

; Points a body's bases at iteration `index`.
define internal void @locate(ptr %loop, ptr %outer, ptr %bases, i64 %index) nounwind {
entry:
  %l = load %Loop, ptr %loop
  %count = extractvalue %Loop %l, 2
  %origins = extractvalue %Loop %l, 3
  %axes = extractvalue %Loop %l, 4
  %first_axis = extractvalue %Loop %l, 5
  br label %start
start:
  %n = phi i64 [0, %entry], [%n.next, %start]
  %origin.at = getelementptr {i64, i64}, ptr %origins, i64 %n
  %origin = load {i64, i64}, ptr %origin.at
  %number = extractvalue {i64, i64} %origin, 0
  %offset = extractvalue {i64, i64} %origin, 1
  %outer.at = getelementptr ptr, ptr %outer, i64 %number
  %base = load ptr, ptr %outer.at
  %address = getelementptr i8, ptr %base, i64 %offset
  %address.at = getelementptr ptr, ptr %bases, i64 %n
  store ptr %address, ptr %address.at
  %n.next = add i64 %n, 1
  %more = icmp ult i64 %n.next, %count
  br i1 %more, label %start, label %axis
axis:
  %left = phi i64 [%axes, %start], [%left.next, %advance]
  %words = phi ptr [%first_axis, %start], [%words.next, %advance]
  %rest = phi i64 [%index, %start], [%rest.next, %advance]
  %finished = icmp eq i64 %left, 0
  br i1 %finished, label %done, label %divide
divide:
  %length = load i64, ptr %words
  %digit = urem i64 %rest, %length
  %rest.next = udiv i64 %rest, %length
  %left.next = sub i64 %left, 1
  %strides = getelementptr i64, ptr %words, i64 1
  %words.next = getelementptr i64, ptr %strides, i64 %count
  br label %advance
advance:
  %m = phi i64 [0, %divide], [%m.next, %advance]
  %stride.at = getelementptr i64, ptr %strides, i64 %m
  %stride = load i64, ptr %stride.at
  %distance = mul i64 %stride, %digit
  %moved.at = getelementptr ptr, ptr %bases, i64 %m
  %old = load ptr, ptr %moved.at
  %moved = getelementptr i8, ptr %old, i64 %distance
  store ptr %moved, ptr %moved.at
  %m.next = add i64 %m, 1
  %others = icmp ult i64 %m.next, %count
  br i1 %others, label %advance, label %axis
done:
  ret void
}

define internal void @run_loop(ptr %team, ptr %watch, ptr %outer, ptr %scratch, ptr %loop,
                               i64 %first, i64 %end) nounwind {
entry:
  %l = load %Loop, ptr %loop
  %steps = extractvalue %Loop %l, 0
  %count = extractvalue %Loop %l, 1
  %base_count = extractvalue %Loop %l, 2
  %arena_offset = extractvalue %Loop %l, 6
  %flag_base = extractvalue %Loop %l, 7
  %runs_all = icmp eq i64 %flag_base, 0
  %bases = alloca ptr, i64 %base_count
  %arena.at = getelementptr ptr, ptr %bases, i64 2
  %own_arena = getelementptr i8, ptr %scratch, i64 %arena_offset
  %is_given = icmp slt i64 %arena_offset, 0
  br label %iterate
iterate:
  %index = phi i64 [%first, %entry], [%index.next, %advance]
  call void @locate(ptr %loop, ptr %outer, ptr %bases, i64 %index)
  br i1 %runs_all, label %body, label %ask
ask:
  %flag_base.at = getelementptr ptr, ptr %bases, i64 %flag_base
  %flag.at = load ptr, ptr %flag_base.at
  %flag = load i8, ptr %flag.at
  %skips = icmp eq i8 %flag, 0
  br i1 %skips, label %advance, label %body
body:
  %given_arena = load ptr, ptr %arena.at
  %arena = select i1 %is_given, ptr %given_arena, ptr %own_arena
  store ptr %arena, ptr %arena.at
  %stopped = call i64 @run_steps(ptr %team, ptr %watch, ptr %bases, ptr %scratch, ptr %steps,
                                 i64 0, i64 %count)
  %healthy = icmp eq i64 %stopped, %count
  br i1 %healthy, label %advance, label %done
advance:
  %index.next = add i64 %index, 1
  %more = icmp ult i64 %index.next, %end
  br i1 %more, label %iterate, label %done
done:
  ret void
}

; The kernel of a library routine. Its argument is a Python function, which says when it is done:
; an interrupt can end that function before its first line.
define void @call_back(ptr %args, ptr %bases, ptr %scratch, i64 %chunk, i64 %first_row, i64 %end_row,
                       i64 %first_column, i64 %end_column, ptr %product, i64 %stride) nounwind {
  %done.at = alloca i64
  store i64 0, ptr %done.at
  %function = load ptr, ptr %args
  call void %function(ptr %bases, i64 %first_row, i64 %end_row, ptr %done.at)
  %done = load i64, ptr %done.at
  %failed = icmp eq i64 %done, 0
  br i1 %failed, label %report, label %leave
report:
  call void @report_exception(ptr %bases)
  br label %leave
leave:
  ret void
}

; The kernel that a profile puts between steps. It puts `time.perf_counter_ns()` in its argument.
define void @stamp(ptr %args, ptr %bases, ptr %scratch, i64 %chunk, i64 %first_row, i64 %end_row,
                   i64 %first_column, i64 %end_column, ptr %product, i64 %stride) nounwind {
  $read_clock
  ret void
}

define internal i64 @share_start(i64 %tasks, i64 %members, i64 %member) nounwind {
  %scaled = mul i64 %tasks, %member
  %start = udiv i64 %scaled, %members
  ret i64 %start
}

; Takes tasks of the open step until none is left, or one sets a status word.
define internal void @work(ptr %team, ptr %watch, i64 %member) nounwind {
entry:
  %job.at = getelementptr %Team, ptr %team, i64 0, i32 3
  %job = load ptr, ptr %job.at
  %step.at = getelementptr %Team, ptr %team, i64 0, i32 4
  %step = load ptr, ptr %step.at
  %bases.at = getelementptr %Team, ptr %team, i64 0, i32 8
  %bases = load ptr, ptr %bases.at
  %j = load %Job, ptr %job
  %all_scratch = extractvalue %Job %j, 3
  %scratch_bytes = extractvalue %Job %j, 4
  %members = extractvalue %Job %j, 5
  %scratch_offset = mul i64 %member, %scratch_bytes
  %scratch = getelementptr i8, ptr %all_scratch, i64 %scratch_offset
  %tasks.at = getelementptr %Step, ptr %step, i64 0, i32 2
  %tasks = load i64, ptr %tasks.at
  %belongs = icmp ult i64 %member, %members
  br i1 %belongs, label %share, label %done
share:
  %visited = phi i64 [0, %entry], [%visited.next, %exhausted]
  %unwrapped = add i64 %member, %visited
  %owner = urem i64 %unwrapped, %members
  %neighbour = add i64 %owner, 1
  %end = call i64 @share_start(i64 %tasks, i64 %members, i64 %neighbour)
  %counter = getelementptr %Team, ptr %team, i64 0, i32 11, i64 %owner
  br label %claim
claim:
  %task = atomicrmw add ptr %counter, i64 1 monotonic
  %claimed = icmp ult i64 %task, %end
  br i1 %claimed, label %run, label %exhausted
run:
  call void @run_task(ptr null, ptr %watch, ptr %bases, ptr %scratch, ptr %step, i64 %task)
  %healthy = call i1 @healthy(ptr %bases)
  br i1 %healthy, label %claim, label %done
exhausted:
  %visited.next = add i64 %visited, 1
  %more = icmp ult i64 %visited.next, %members
  br i1 %more, label %share, label %done
done:
  ret void
}

define internal void @run_together(ptr %team, ptr %watch, ptr %bases, ptr %step,
                                   i64 %tasks) nounwind {
entry:
  %job.at = getelementptr %Team, ptr %team, i64 0, i32 3
  %job = load ptr, ptr %job.at
  %members.at = getelementptr %Job, ptr %job, i64 0, i32 5
  %members = load i64, ptr %members.at
  br label %deal
deal:
  %owner = phi i64 [0, %entry], [%owner.next, %deal]
  %start = call i64 @share_start(i64 %tasks, i64 %members, i64 %owner)
  %counter = getelementptr %Team, ptr %team, i64 0, i32 11, i64 %owner
  store i64 %start, ptr %counter
  %owner.next = add i64 %owner, 1
  %more = icmp ult i64 %owner.next, %members
  br i1 %more, label %deal, label %open
open:
  %step.at = getelementptr %Team, ptr %team, i64 0, i32 4
  store ptr %step, ptr %step.at
  %bases.at = getelementptr %Team, ptr %team, i64 0, i32 8
  store ptr %bases, ptr %bases.at
  %ticket.at = getelementptr %Team, ptr %team, i64 0, i32 5
  %last_ticket = load i64, ptr %ticket.at
  %ticket = add i64 %last_ticket, 1
  store i64 %ticket, ptr %ticket.at
  store atomic i64 %ticket, ptr %team seq_cst, align 8
  call void @work(ptr %team, ptr %watch, i64 0)
  store atomic i64 0, ptr %team seq_cst, align 8
  %inside.at = getelementptr %Team, ptr %team, i64 0, i32 1
  br label %drain
drain:
  %spins = phi i64 [0, %open], [%spins.next, %wait]
  %inside = load atomic i64, ptr %inside.at seq_cst, align 8
  %empty = icmp eq i64 %inside, 0
  br i1 %empty, label %done, label %wait
wait:
  call void @relax(i64 %spins)
  %spins.next = add i64 %spins, 1
  br label %drain
done:
  ret void
}

; Runs steps until they end or one sets a status word, and returns where it stopped.
define internal i64 @run_steps(ptr %team, ptr %watch, ptr %bases, ptr %scratch, ptr %steps,
                               i64 %first, i64 %count) nounwind {
entry:
  %alone = icmp eq ptr %team, null
  br label %next
next:
  %n = phi i64 [%first, %entry], [%n.next, %check]
  %finished = icmp eq i64 %n, %count
  br i1 %finished, label %done, label %start
start:
  %step = getelementptr %Step, ptr %steps, i64 %n
  %s = load %Step, ptr %step
  %tasks = extractvalue %Step %s, 2
  %worth = extractvalue %Step %s, 9
  %small = icmp eq i64 %worth, 0
  %serial = or i1 %small, %alone
  br i1 %serial, label %by_itself, label %together
by_itself:
  %task = phi i64 [0, %start], [%task.next, %between]
  call void @run_task(ptr %team, ptr %watch, ptr %bases, ptr %scratch, ptr %step, i64 %task)
  %task.next = add i64 %task, 1
  %more = icmp ult i64 %task.next, %tasks
  br i1 %more, label %between, label %check
between:
  %sound = call i1 @healthy(ptr %bases)
  br i1 %sound, label %by_itself, label %done
together:
  call void @run_together(ptr %team, ptr %watch, ptr %bases, ptr %step, i64 %tasks)
  br label %check
check:
  %healthy = call i1 @healthy(ptr %bases)
  %n.next = add i64 %n, 1
  br i1 %healthy, label %next, label %done
done:
  ret i64 %n
}

define internal void @lead(ptr %team) nounwind {
entry:
  %job.at = getelementptr %Team, ptr %team, i64 0, i32 3
  %job = load ptr, ptr %job.at
  %j = load %Job, ptr %job
  %steps = extractvalue %Job %j, 0
  %first = extractvalue %Job %j, 1
  %count = extractvalue %Job %j, 2
  %scratch = extractvalue %Job %j, 3
  %members = extractvalue %Job %j, 5
  %alone = icmp eq i64 %members, 1
  %helpers = select i1 %alone, ptr null, ptr %team
  %committed = extractvalue %Job %j, 6
  %bases = getelementptr %Job, ptr %job, i64 0, i32 8
  %watch.at = getelementptr %Team, ptr %team, i64 0, i32 10
  %watch = load ptr, ptr %watch.at
  %reached = call i64 @run_steps(ptr %helpers, ptr %watch, ptr %bases, ptr %scratch, ptr %steps,
                                 i64 %first, i64 %committed)
  %arrived = icmp eq i64 %reached, %committed
  br i1 %arrived, label %commit, label %done
commit:
  %end = call i64 @run_steps(ptr %helpers, ptr null, ptr %bases, ptr %scratch, ptr %steps,
                             i64 %committed, i64 %count)
  br label %done
done:
  %stopped = phi i64 [%reached, %entry], [%end, %commit]
  %is_complete = icmp eq i64 %stopped, %count
  %complete = zext i1 %is_complete to i64
  %complete.at = extractvalue %Job %j, 7
  store i64 %complete, ptr %complete.at
  %stopped.at = getelementptr %Team, ptr %team, i64 0, i32 6
  store i64 %stopped, ptr %stopped.at
  %running.at = getelementptr %Team, ptr %team, i64 0, i32 2
  store atomic i64 0, ptr %running.at seq_cst, align 8
  ret void
}

; Joins every step that opens, and returns after `patience` spins with no job running.
define void @help(ptr %team, i64 %member, i64 %patience) nounwind {
entry:
  %own_mode = call i64 @float_mode()
  %inside.at = getelementptr %Team, ptr %team, i64 0, i32 1
  %running.at = getelementptr %Team, ptr %team, i64 0, i32 2
  br label %watch
watch:
  %served = phi i64 [0, %entry], [%ticket, %leave], [%served, %idle]
  %idle_spins = phi i64 [0, %entry], [0, %leave], [%idle_spins.next, %idle]
  %spins = phi i64 [0, %entry], [0, %leave], [%spins.next, %idle]
  %ticket = load atomic i64, ptr %team seq_cst, align 8
  %fresh = icmp ugt i64 %ticket, %served
  br i1 %fresh, label %enter, label %idle
enter:
  atomicrmw add ptr %inside.at, i64 1 seq_cst
  ; The leader may have closed the step, and seen nobody inside, since the first look.
  %again = load atomic i64, ptr %team seq_cst, align 8
  %still_open = icmp eq i64 %again, %ticket
  br i1 %still_open, label %join, label %leave
join:
  %mode.at = getelementptr %Team, ptr %team, i64 0, i32 9
  %mode = load i64, ptr %mode.at
  call void @set_float_mode(i64 %mode)
  call void @work(ptr %team, ptr null, i64 %member)
  br label %leave
leave:
  atomicrmw sub ptr %inside.at, i64 1 seq_cst
  br label %watch
idle:
  call void @relax(i64 %spins)
  %spins.next = add i64 %spins, 1
  %running = load atomic i64, ptr %running.at seq_cst, align 8
  %no_job = icmp eq i64 %running, 0
  %longer = add i64 %idle_spins, 1
  %idle_spins.next = select i1 %no_job, i64 %longer, i64 0
  %stay = icmp ule i64 %idle_spins.next, %patience
  br i1 %stay, label %watch, label %done
done:
  call void @set_float_mode(i64 %own_mode)
  ret void
}

define internal void @openmp_member(ptr %team) nounwind {
  %thread_number.at = getelementptr %Team, ptr %team, i64 0, i32 7
  %thread_number = load ptr, ptr %thread_number.at
  %number = call i32 %thread_number()
  %leads = icmp eq i32 %number, 0
  br i1 %leads, label %leader, label %helper
leader:
  call void @lead(ptr %team)
  ret void
helper:
  %member = zext i32 %number to i64
  call void @help(ptr %team, i64 %member, i64 0)
  ret void
}

; Runs a job: inside an OpenMP region if `gomp_parallel` is given, else with whoever is in `help`.
; Its caller holds the GIL.
; A built-in function of Python's, which takes the bytes of a %Call. Through ctypes, that call
; would cost as much as a small op does.
define ptr @run(ptr %self, ptr %bytes) nounwind {
  %call = call ptr @PyBytes_AsString(ptr %bytes)
  %team = load ptr, ptr %call
  %gomp_parallel.at = getelementptr %Call, ptr %call, i64 0, i32 1
  %gomp_parallel = load ptr, ptr %gomp_parallel.at
  %thread_number.at = getelementptr %Call, ptr %call, i64 0, i32 2
  %thread_number = load ptr, ptr %thread_number.at
  %job = getelementptr %Call, ptr %call, i64 0, i32 3
  %stopped = call i64 @run_job(ptr %team, ptr %job, ptr %gomp_parallel, ptr %thread_number)
  %error = call ptr @PyErr_Occurred()
  %fine = icmp eq ptr %error, null
  br i1 %fine, label %answer, label %raise
answer:
  %number = call ptr @PyLong_FromLongLong(i64 %stopped)
  ret ptr %number
raise:
  ret ptr null
}

define internal i64 @run_job(ptr %team, ptr %job, ptr %gomp_parallel, ptr %thread_number) nounwind {
  %watch = alloca %Watch
  %thread = call ptr @PyEval_SaveThread()
  %fresh = insertvalue %Watch {i64 $work_between_signals, ptr null}, ptr %thread, 1
  store %Watch %fresh, ptr %watch
  %watch.at = getelementptr %Team, ptr %team, i64 0, i32 10
  store ptr %watch, ptr %watch.at
  %job.at = getelementptr %Team, ptr %team, i64 0, i32 3
  store ptr %job, ptr %job.at
  %mode = call i64 @float_mode()
  %mode.at = getelementptr %Team, ptr %team, i64 0, i32 9
  store i64 %mode, ptr %mode.at
  %running.at = getelementptr %Team, ptr %team, i64 0, i32 2
  store atomic i64 1, ptr %running.at seq_cst, align 8
  %own_threads = icmp eq ptr %gomp_parallel, null
  br i1 %own_threads, label %own, label %borrowed
own:
  call void @lead(ptr %team)
  br label %done
borrowed:
  %thread_number.at = getelementptr %Team, ptr %team, i64 0, i32 7
  store ptr %thread_number, ptr %thread_number.at
  %members.at = getelementptr %Job, ptr %job, i64 0, i32 5
  %members = load i64, ptr %members.at
  %threads = trunc i64 %members to i32
  call void %gomp_parallel(ptr @openmp_member, ptr %team, i32 %threads, i32 0)
  br label %done
done:
  %stopped.at = getelementptr %Team, ptr %team, i64 0, i32 6
  %stopped = load i64, ptr %stopped.at
  call void @PyEval_RestoreThread(ptr %thread)
  ret i64 %stopped
}
