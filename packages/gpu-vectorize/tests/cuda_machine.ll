; The emulated GPU's memory checks and warp scheduler. cuda_machine.py drives it.

%Region = type { i64, i64, ptr }        ; first address, end, and a byte of permissions per byte
%Thread = type { ptr, i32, i32, [2 x i64] }  ; frame, state, shuffles so far, the last two offers

@regions = global ptr null              ; ends with a null region
@fault = global [3 x i64] zeroinitializer    ; the first fault's kind, address and thread
@tid = global i32 0
@ntid = global i32 0
@ctaid = global i32 0
@nctaid = global i32 0
@threads = global [1024 x %Thread] zeroinitializer
@nowhere = global [64 x i8] zeroinitializer, align 64

declare ptr @realloc(ptr, i64)

define internal ptr @report(i64 %kind, i64 %address) {
  %earlier = load i64, ptr @fault
  %is_first = icmp eq i64 %earlier, 0
  br i1 %is_first, label %record, label %done
record:
  %tid = load i32, ptr @tid
  %thread = zext i32 %tid to i64
  store i64 %kind, ptr @fault
  store i64 %address, ptr getelementptr (i64, ptr @fault, i32 1)
  store i64 %thread, ptr getelementptr (i64, ptr @fault, i32 2)
  br label %done
done:
  ret ptr @nowhere
}

; Gives `pointer` back if the access is allowed, and else a harmless address.
; Permissions: 1 read, 2 write once, 4 write often, 8 has been written once.
define ptr @emulated.access(ptr %pointer, i64 %size, i64 %align, i1 %is_store) {
entry:
  %address = ptrtoint ptr %pointer to i64
  %stop = add i64 %address, %size
  %extra = urem i64 %address, %align
  %first = load ptr, ptr @regions
  %is_aligned = icmp eq i64 %extra, 0
  br i1 %is_aligned, label %search, label %refuse
search:
  %at = phi ptr [%first, %entry], [%next, %compare]
  %region = load %Region, ptr %at
  %low = extractvalue %Region %region, 0
  %high = extractvalue %Region %region, 1
  %shadow = extractvalue %Region %region, 2
  %is_last = icmp eq ptr %shadow, null
  br i1 %is_last, label %refuse, label %compare
compare:
  %next = getelementptr %Region, ptr %at, i32 1
  %start = sub i64 %address, %low
  %length = sub i64 %high, %low
  %starts_inside = icmp ult i64 %start, %length
  %ends_inside = icmp ule i64 %stop, %high
  %is_inside = and i1 %starts_inside, %ends_inside
  br i1 %is_inside, label %byte, label %search
byte:
  %n = phi i64 [0, %compare], [%n.next, %mark]
  %offset = add i64 %start, %n
  %slot = getelementptr i8, ptr %shadow, i64 %offset
  %has = load i8, ptr %slot
  %needs = select i1 %is_store, i8 6, i8 1
  %granted = and i8 %has, %needs
  %is_denied = icmp eq i8 %granted, 0
  %was_written = icmp eq i8 %has, 8
  %again = select i1 %is_store, i64 3, i64 4
  %denial = select i1 %was_written, i64 %again, i64 2
  br i1 %is_denied, label %refuse, label %mark
mark:
  %is_once = icmp eq i8 %granted, 2
  %readable = or i8 %has, 1
  %now = select i1 %is_once, i8 8, i8 %readable
  store i8 %now, ptr %slot
  %n.next = add i64 %n, 1
  %is_done = icmp eq i64 %n.next, %size
  br i1 %is_done, label %allow, label %byte
allow:
  ret ptr %pointer
refuse:
  %kind = phi i64 [1, %entry], [2, %search], [%denial, %byte]
  %harmless = call ptr @report(i64 %kind, i64 %address)
  ret ptr %harmless
}

define internal ptr @field(i32 %thread, i64 %offset) {
  %start = getelementptr %Thread, ptr @threads, i32 %thread
  %field = getelementptr i8, ptr %start, i64 %offset
  ret ptr %field
}

define ptr @emulated.frame(i64 %size) {
  %tid = load i32, ptr @tid
  %slot = call ptr @field(i32 %tid, i64 0)
  %old = load ptr, ptr %slot
  %frame = call ptr @realloc(ptr %old, i64 %size)
  store ptr %frame, ptr %slot
  ret ptr %frame
}

; States: 0 not started, 1 may go on, 2 at a barrier, 3 exited.
define void @emulated.pause(i32 %state) {
  %tid = load i32, ptr @tid
  %slot = call ptr @field(i32 %tid, i64 8)
  store i32 %state, ptr %slot
  ret void
}

; An offer is a word and the number of its shuffle. A partner may be one shuffle ahead.
define internal ptr @offer_of(i32 %thread, i32 %number) {
  %offers = call ptr @field(i32 %thread, i64 16)
  %parity = and i32 %number, 1
  %offer = getelementptr i64, ptr %offers, i32 %parity
  ret ptr %offer
}

define void @emulated.offer(i32 %word) {
  %tid = load i32, ptr @tid
  %counter = call ptr @field(i32 %tid, i64 12)
  %before = load i32, ptr %counter
  %number = add i32 %before, 1
  store i32 %number, ptr %counter
  %offer = call ptr @offer_of(i32 %tid, i32 %number)
  %tag = getelementptr i32, ptr %offer, i32 1
  store i32 %word, ptr %offer
  store i32 %number, ptr %tag
  ret void
}

define i32 @emulated.accept(i32 %distance) {
  %tid = load i32, ptr @tid
  %counter = call ptr @field(i32 %tid, i64 12)
  %number = load i32, ptr %counter
  %within_warp = and i32 %distance, 31
  %partner = xor i32 %tid, %within_warp
  %offer = call ptr @offer_of(i32 %partner, i32 %number)
  %tag = getelementptr i32, ptr %offer, i32 1
  %word = load i32, ptr %offer
  %offered = load i32, ptr %tag
  %took_part = icmp eq i32 %offered, %number
  br i1 %took_part, label %done, label %absent
absent:
  call ptr @report(i64 5, i64 0)
  br label %done
done:
  ret i32 %word
}

; Gives each thread of a warp one turn, and says whether any ran.
define i1 @step(ptr %kernel, ptr %arguments, i32 %first, i32 %stop) {
entry:
  br label %thread
thread:
  %tid = phi i32 [%first, %entry], [%tid.next, %next]
  %any = phi i1 [false, %entry], [%any.next, %next]
  store i32 %tid, ptr @tid
  %slot = call ptr @field(i32 %tid, i64 8)
  %state = load i32, ptr %slot
  switch i32 %state, label %next [i32 0, label %start  i32 1, label %resume]
start:
  call ptr %kernel(ptr %arguments)
  br label %next
resume:
  %handle = call ptr @field(i32 %tid, i64 0)
  %frame = load ptr, ptr %handle
  call void @llvm.coro.resume(ptr %frame)
  br label %next
next:
  %any.next = phi i1 [%any, %thread], [true, %start], [true, %resume]
  %tid.next = add i32 %tid, 1
  %is_done = icmp eq i32 %tid.next, %stop
  br i1 %is_done, label %done, label %thread
done:
  ret i1 %any.next
}

; Runs a warp until each thread is at a barrier or has exited.
define void @run_warp(ptr %kernel, ptr %arguments, i32 %first, i32 %stop) {
  br label %again
again:
  %ran = call i1 @step(ptr %kernel, ptr %arguments, i32 %first, i32 %stop)
  br i1 %ran, label %again, label %done
done:
  ret void
}
