; Buffers, and the call of an executable on them. entry.ll has the types. The GIL guards every change.

define internal void @count_bytes(ptr %kind, i64 %sign) alwaysinline {
  %bytes = call i64 @number(ptr %kind, i64 2)
  %change = mul i64 %bytes, %sign
  %device = call ptr @pointer(ptr %kind, i64 3)
  call void @add(ptr %device, i64 2, i64 %change)
  ret void
}

define internal i1 @is_deleted(ptr %buffer) alwaysinline {
  %flag = call i64 @number(ptr %buffer, i64 3)
  %is.deleted = icmp ne i64 %flag, 0
  ret i1 %is.deleted
}

define ptr @hlox_new_buffer(ptr %kind, ptr %array) nounwind noinline {
  %buffer = call ptr @malloc(i64 40)
  %answers = call ptr @pointer(ptr %kind, i64 1)
  %1 = insertvalue %Buffer zeroinitializer, ptr %kind, 0
  %2 = insertvalue %Buffer %1, ptr %answers, 1
  %3 = insertvalue %Buffer %2, ptr %array, 2
  store %Buffer %3, ptr %buffer
  call void @Py_IncRef(ptr %array)
  call void @count_bytes(ptr %kind, i64 1)
  ret ptr %buffer
}

define internal ptr @delete(ptr %buffer, i64 %unused) nounwind noinline {
entry:
  %is.deleted = call i1 @is_deleted(ptr %buffer)
  br i1 %is.deleted, label %done, label %drop
drop:
  call void @add(ptr %buffer, i64 3, i64 1)
  %kind = load ptr, ptr %buffer
  call void @count_bytes(ptr %kind, i64 -1)
  %array = call ptr @pointer(ptr %buffer, i64 2)
  call void @Py_DecRef(ptr %array)
  br label %done
done:
  ret ptr null
}

define ptr @Buffer_Delete(ptr %arguments) nounwind {
  %buffer = call ptr @pointer(ptr %arguments, i64 2)
  call void @let_go(ptr @delete, ptr %buffer)
  ret ptr null
}

define ptr @Buffer_Destroy(ptr %arguments) nounwind {
entry:
  %buffer = call ptr @pointer(ptr %arguments, i64 2)
  %is.deleted = call i1 @is_deleted(ptr %buffer)
  br i1 %is.deleted, label %free, label %delete
delete:
  call ptr @Buffer_Delete(ptr %arguments)
  br label %free
free:
  call void @free(ptr %buffer)
  ret ptr null
}

define ptr @Buffer_IsDeleted(ptr %arguments) nounwind {
  %buffer = call ptr @pointer(ptr %arguments, i64 2)
  %is.deleted = call i1 @is_deleted(ptr %buffer)
  %byte = zext i1 %is.deleted to i8
  %answer.at = call ptr @at(ptr %arguments, i64 3)
  store i8 %byte, ptr %answer.at
  ret ptr null
}

; Waits for the device first. If that fails, Python finds out why.
define ptr @Buffer_ReadyEvent(ptr %arguments) nounwind {
entry:
  call void @set(ptr %arguments, i64 3, ptr @hlox_event)
  %buffer = call ptr @pointer(ptr %arguments, i64 2)
  %kind = load ptr, ptr %buffer
  %device = call ptr @pointer(ptr %kind, i64 3)
  %wait = call ptr @pointer(ptr %device, i64 3)
  %is.synchronous = icmp eq ptr %wait, null
  br i1 %is.synchronous, label %done, label %block
block:
  %queue = call ptr @pointer(ptr %device, i64 4)
  %status = call i32 %wait(ptr %queue)
  %failed = icmp ne i32 %status, 0
  br i1 %failed, label %fail, label %done
fail:  ; The call itself must succeed, so a failure is an event of its own, which holds the error.
  %error = call ptr @python(ptr %arguments, i64 $Buffer_ReadyEvent)
  %is.fine = icmp eq ptr %error, null
  %event = select i1 %is.fine, ptr @hlox_event, ptr %error
  call void @set(ptr %arguments, i64 3, ptr %event)
  br label %done
done:
  ret ptr null
}

define ptr @Event_Error(ptr %arguments) nounwind {
entry:
  %event = call ptr @pointer(ptr %arguments, i64 2)
  %is.fine = icmp eq ptr %event, @hlox_event
  br i1 %is.fine, label %fine, label %copy
fine:
  ret ptr null
copy:
  %length = call i64 @number(ptr %event, i64 2)
  %size = add i64 %length, 24
  %error = call ptr @malloc(i64 %size)
  call void @llvm.memcpy.p0.p0.i64(ptr %error, ptr %event, i64 %size, i1 false)
  ret ptr %error
}

define ptr @Event_Destroy(ptr %arguments) nounwind {
  %event = call ptr @pointer(ptr %arguments, i64 2)
  %is.shared = icmp eq ptr %event, @hlox_event
  %own = select i1 %is.shared, ptr null, ptr %event
  call void @free(ptr %own)
  ret ptr null
}

; An outside reference holds the array too, so that it outlasts a deletion of the buffer.
define internal ptr @lend(ptr %buffer, i64 %unused) nounwind {
entry:
  %is.deleted = call i1 @is_deleted(ptr %buffer)
  br i1 %is.deleted, label %fail, label %hold
fail:
  %error = call ptr @error(ptr @text.deleted, i64 36)
  ret ptr %error
hold:
  call void @add(ptr %buffer, i64 4, i64 1)
  %array = call ptr @pointer(ptr %buffer, i64 2)
  call void @Py_IncRef(ptr %array)
  ret ptr null
}

define ptr @Buffer_IncreaseExternalReferenceCount(ptr %arguments) nounwind {
  %buffer = call ptr @pointer(ptr %arguments, i64 2)
  %error = call ptr @locked(ptr @lend, ptr %buffer, i64 0, i1 true)
  ret ptr %error
}

define internal ptr @take_back(ptr %buffer, i64 %unused) nounwind {
  call void @add(ptr %buffer, i64 4, i64 -1)
  %error = call ptr @release(ptr %buffer, i64 0)
  ret ptr %error
}

define ptr @Buffer_DecreaseExternalReferenceCount(ptr %arguments) nounwind {
  %buffer = call ptr @pointer(ptr %arguments, i64 2)
  call void @let_go(ptr @take_back, ptr %buffer)
  ret ptr null
}

; Executables. One record is both the loaded executable and the plain one, and each holds its owner.

define internal ptr @release(ptr %handle, i64 %unused) nounwind {
  %object = call ptr @pointer(ptr %handle, i64 2)
  call void @Py_DecRef(ptr %object)
  ret ptr null
}

define internal ptr @retain(ptr %handle, i64 %unused) nounwind {
  %object = call ptr @pointer(ptr %handle, i64 2)
  call void @Py_IncRef(ptr %object)
  ret ptr null
}

define ptr @LoadedExecutable_GetExecutable(ptr %arguments) nounwind {
  %executable = call ptr @pointer(ptr %arguments, i64 2)
  call ptr @locked(ptr @retain, ptr %executable, i64 0, i1 false)
  call void @set(ptr %arguments, i64 3, ptr %executable)
  ret ptr null
}

define ptr @Executable_Destroy(ptr %arguments) nounwind {
  %executable = call ptr @pointer(ptr %arguments, i64 2)
  call void @let_go(ptr @release, ptr %executable)
  ret ptr null
}

; The words of a call's arguments: 2 the executable, 3 the options, 4 each device's list of buffers,
; 5 the number of devices, 6 the length of a list, 7 each device's list for results, 8 null or their events.
; Words 7 and 8 of the options list and count the positions that must not be donated.

; Adds `amount` to the readers of each of the call's `total` buffers. JAX keeps them for the whole call.
define internal void @count_readers(ptr %arguments, i64 %total, i64 %amount) nounwind noinline {
entry:
  br label %check
check:
  %i = phi i64 [0, %entry], [%next, %look]
  %all = icmp eq i64 %i, %total
  br i1 %all, label %done, label %look
look:
  %buffer = call ptr @argument(ptr %arguments, i64 %i)
  call void @add(ptr %buffer, i64 4, i64 %amount)
  %next = add i64 %i, 1
  br label %check
done:
  ret void
}

; Buffer `i` of a call, counting through one device's after another's.
define internal ptr @argument(ptr %arguments, i64 %i) alwaysinline {
  %lists = call ptr @pointer(ptr %arguments, i64 4)
  %count = call i64 @number(ptr %arguments, i64 6)
  %device = udiv i64 %i, %count
  %position = urem i64 %i, %count
  %list = call ptr @pointer(ptr %lists, i64 %device)
  %buffer = call ptr @pointer(ptr %list, i64 %position)
  ret ptr %buffer
}

; Whether the run may have the buffer: it is the only reader, and the call's options do not keep it.
define internal i1 @may_take(ptr %buffer, i64 %position, ptr %options) alwaysinline {
entry:
  %readers = call i64 @number(ptr %buffer, i64 4)
  %is.shared = icmp ne i64 %readers, 1
  %kept = call ptr @pointer(ptr %options, i64 7)
  %count = call i64 @number(ptr %options, i64 8)
  br i1 %is.shared, label %no, label %check
check:
  %i = phi i64 [0, %entry], [%next, %look]
  %all = icmp eq i64 %i, %count
  br i1 %all, label %yes, label %look
look:
  %listed = call i64 @number(ptr %kept, i64 %i)
  %next = add i64 %i, 1
  %matches = icmp eq i64 %listed, %position
  br i1 %matches, label %no, label %check
yes:
  ret i1 true
no:
  ret i1 false
}

; Fills `arrays` from the buffers, and lists in `taken` those that are donated, with null for the others.
define internal ptr @gather(ptr %arguments, ptr %arrays, ptr %taken, i64 %total) nounwind noinline {
entry:
  %executable = call ptr @pointer(ptr %arguments, i64 2)
  %options = call ptr @pointer(ptr %arguments, i64 3)
  %count = call i64 @number(ptr %executable, i64 4)
  %donations = call ptr @pointer(ptr %executable, i64 5)
  br label %check
check:
  %i = phi i64 [0, %entry], [%next, %keep]
  %all = icmp eq i64 %i, %total
  br i1 %all, label %done, label %look
look:
  %position = urem i64 %i, %count
  %buffer = call ptr @argument(ptr %arguments, i64 %i)
  %own = call ptr @pointer(ptr %buffer, i64 2)
  %is.deleted = call i1 @is_deleted(ptr %buffer)
  br i1 %is.deleted, label %refuse, label %live
live:
  %donation = call i64 @number(ptr %donations, i64 %position)
  %is.donated = icmp ne i64 %donation, 0
  br i1 %is.donated, label %donate, label %share
donate:
  %may.take = call i1 @may_take(ptr %buffer, i64 %position, ptr %options)
  br i1 %may.take, label %share, label %copy
share:
  %doomed = phi ptr [null, %live], [%buffer, %donate]
  call void @Py_IncRef(ptr %own)
  br label %keep
copy:
  %twin = call ptr (ptr, ptr, ptr, ...) @PyObject_CallMethod(ptr %own, ptr @name.copy, ptr null)
  %raised = icmp eq ptr %twin, null
  br i1 %raised, label %fail, label %keep
keep:
  %array = phi ptr [%own, %share], [%twin, %copy]
  %victim = phi ptr [%doomed, %share], [null, %copy]
  call i32 @PyTuple_SetItem(ptr %arrays, i64 %i, ptr %array)
  call void @set(ptr %taken, i64 %i, ptr %victim)
  %next = add i64 %i, 1
  br label %check
refuse:
  %refusal = call ptr @error(ptr @text.deleted, i64 36)
  ret ptr %refusal
fail:
  %error = call ptr @caught()
  ret ptr %error
done:
  ret ptr null
}

define internal void @delete_all(ptr %buffers, i64 %count) alwaysinline {
entry:
  br label %check
check:
  %i = phi i64 [0, %entry], [%next, %look], [%next, %delete]
  %all = icmp eq i64 %i, %count
  br i1 %all, label %done, label %look
look:
  %buffer = call ptr @pointer(ptr %buffers, i64 %i)
  %next = add i64 %i, 1
  %is.kept = icmp eq ptr %buffer, null
  br i1 %is.kept, label %check, label %delete
delete:
  call ptr @delete(ptr %buffer, i64 0)
  br label %check
done:
  ret void
}

; Makes a buffer for each result, and gives each device its event if the caller wants one.
; Without results, the buffers start out deleted.
define internal void @scatter(ptr %arguments, ptr %results) nounwind noinline {
entry:
  %has.results = icmp ne ptr %results, null
  %executable = call ptr @pointer(ptr %arguments, i64 2)
  %devices = call i64 @number(ptr %arguments, i64 5)
  %lists = call ptr @pointer(ptr %arguments, i64 7)
  %events = call ptr @pointer(ptr %arguments, i64 8)
  %wants.events = icmp ne ptr %events, null
  %count = call i64 @number(ptr %executable, i64 6)
  %kinds = call ptr @pointer(ptr %executable, i64 7)
  br label %each.device
each.device:
  %device = phi i64 [0, %entry], [%next.device, %check]
  %next.device = add i64 %device, 1
  %first = mul i64 %device, %count
  %all.devices = icmp eq i64 %device, %devices
  br i1 %all.devices, label %done, label %start
start:
  br i1 %wants.events, label %event, label %check
event:
  call void @set(ptr %events, i64 %device, ptr @hlox_event)
  br label %check
check:
  %position = phi i64 [0, %start], [0, %event], [%next, %keep]
  %all = icmp eq i64 %position, %count
  br i1 %all, label %each.device, label %look
look:
  %i = add i64 %first, %position
  %kind = call ptr @pointer(ptr %kinds, i64 %i)
  br i1 %has.results, label %wrap, label %void
wrap:
  %array = call ptr @PyTuple_GetItem(ptr %results, i64 %i)
  %full = call ptr @hlox_new_buffer(ptr %kind, ptr %array)
  br label %keep
void:
  %empty = call ptr @hlox_new_buffer(ptr %kind, ptr null)
  call ptr @delete(ptr %empty, i64 0)
  br label %keep
keep:
  %buffer = phi ptr [%full, %wrap], [%empty, %void]
  %list = call ptr @pointer(ptr %lists, i64 %device)
  call void @set(ptr %list, i64 %position, ptr %buffer)
  %next = add i64 %position, 1
  br label %check
done:
  ret void
}

define internal ptr @execute(ptr %arguments, i64 %total) nounwind {
entry:
  %taken = alloca ptr, i64 %total
  %arrays = call ptr @PyTuple_New(i64 %total)
  %no.memory = icmp eq ptr %arrays, null
  br i1 %no.memory, label %fail, label %gather
gather:
  %refusal = call ptr @gather(ptr %arguments, ptr %arrays, ptr %taken, i64 %total)
  %refused = icmp ne ptr %refusal, null
  br i1 %refused, label %done, label %run
run:
  call void @delete_all(ptr %taken, i64 %total)
  %executable = call ptr @pointer(ptr %arguments, i64 2)
  %function = call ptr @pointer(ptr %executable, i64 3)
  %results = call ptr @PyObject_CallObject(ptr %function, ptr %arrays)
  %raised = icmp eq ptr %results, null
  br i1 %raised, label %look, label %scatter
look:
  %is.interrupted = call i1 @is_interrupted()
  br i1 %is.interrupted, label %defer, label %fail
defer:
  %interruption = call ptr @take_exception()
  call void @scatter(ptr %arguments, ptr null)
  call void @Py_DecRef(ptr %arrays)
  call i32 @Py_AddPendingCall(ptr @raise, ptr %interruption)
  ret ptr null
scatter:
  call void @scatter(ptr %arguments, ptr %results)
  call void @Py_DecRef(ptr %results)
  br label %done
fail:
  %failure = call ptr @caught()
  br label %done
done:
  %error = phi ptr [%refusal, %gather], [null, %scatter], [%failure, %fail]
  call void @Py_DecRef(ptr %arrays)
  ret ptr %error
}

; A run lets go of the GIL, and another thread may then donate what it is reading.
define internal ptr @execute_as_reader(ptr %arguments, i64 %total) nounwind {
  call void @count_readers(ptr %arguments, i64 %total, i64 1)
  %error = call ptr @execute(ptr %arguments, i64 %total)
  call void @count_readers(ptr %arguments, i64 %total, i64 -1)
  ret ptr %error
}

define ptr @LoadedExecutable_Execute(ptr %arguments) nounwind {
entry:
  %executable = call ptr @pointer(ptr %arguments, i64 2)
  %expected = call i64 @number(ptr %executable, i64 4)
  %devices = call i64 @number(ptr %arguments, i64 5)
  %count = call i64 @number(ptr %arguments, i64 6)
  %fits = icmp eq i64 %count, %expected
  br i1 %fits, label %run, label %refuse
run:
  %total = mul i64 %devices, %count
  %error = call ptr @locked(ptr @execute_as_reader, ptr %arguments, i64 %total, i1 true)
  ret ptr %error
refuse:
  %refusal = call ptr @error(ptr @text.count, i64 43)
  ret ptr %refusal
}
