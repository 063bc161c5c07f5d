; The functions that JAX calls. Each takes a structure: two words of header, and then its arguments.
; It gives null or an error. JAX calls from any thread, with or without the GIL, and even while Python
; shuts down; and it aborts if one of its simple questions fails. So those never run Python.
;
; A structure is read by the numbers of its words. Word 2 of the arguments is nearly always the handle
; that the call is about, and the results follow it. native.py puts a function's number for a dollar
; sign and its name.

; records.py makes all handles but buffers. A handle's second word points at its answers: for each
; function, null, or a count of bytes and then the bytes that follow the handle in its arguments.
%Buffer = type {
  ptr,  ; 0 its kind
  ptr,  ; 1 its kind's answers
  ptr,  ; 2 Python: the array
  i64,  ; 3 whether it is deleted
  i64   ; 4 its readers: the runs that have it as an argument, and outside references such as NumPy's
}
%Kind = type {  ; what buffers of one shape on one device have in common
  ptr, ptr,
  i64,  ; 2 the bytes in each
  ptr   ; 3 the device
}
%Device = type {
  ptr, ptr,
  i64,  ; 2 the bytes in its buffers
  ptr,  ; 3 null, or a function that waits for the device and gives 0 if all is well
  ptr   ; 4 that function's argument
}
%Executable = type {
  ptr, ptr,
  ptr,  ; 2 Python: the owner of this record
  ptr,  ; 3 Python: a function from every device's arguments to a tuple of every device's results
  i64,  ; 4 the number of arguments on each device
  ptr,  ; 5 for each, a word that says whether it is donated
  i64,  ; 6 the number of results on each device
  ptr   ; 7 the kind of each result of each device
}
%Error = type { ptr, i64, i64, [0 x i8] }  ; the table of methods, the code, the length, the message
%Note = type { ptr, ptr, ptr }  ; what JAX attaches to a memory: the next note, a key, a value

@hlox_dispatch = global ptr null  ; Python: a function of a function's number and its arguments' address
@hlox_describe = global ptr null  ; Python: from an exception to bytes, a code and then a message
@hlox_main_thread = global i64 0
@hlox_push_cleanup = global ptr null  ; the C library's `_pthread_cleanup_push`, if it has one
@hlox_cleanup_key = global i32 0  ; the `pthread_key_t` of each thread's record for that
@hlox_guests = global i64 0  ; the threads in `let_go` that are not Python's
@is.exiting = internal global i8 0
@PyExc_Exception = external global ptr
@hlox_event = global i64 0  ; Work is done, or queued in order, when a call returns, so one event serves.
@error.methods = internal constant { i64, ptr, i64, ptr, ptr, ptr, ptr } {
    i64 56, ptr null, i64 8, ptr @free, ptr @error.message, ptr @error.code, ptr @hlox_nothing }
@hlox_memory_methods = constant { i64, ptr, i64, ptr, ptr } {
    i64 40, ptr null, i64 8, ptr @memory.get, ptr @memory.set }
@text.closed = internal constant [25 x i8] c"\09Python is shutting down\00"
@text.count = internal constant [43 x i8] c"\03the program got the wrong number of arrays"
@text.deleted = internal constant [36 x i8] c"\03Buffer has been deleted or donated."
@text.interrupted = internal constant [21 x i8] c"\01hlox was interrupted"
@format.dispatch = internal constant [3 x i8] c"nn\00"
@name.copy = internal constant [5 x i8] c"copy\00"

declare ptr @malloc(i64)
declare void @free(ptr)
declare i32 @pause()
declare ptr @pthread_getspecific(i32)
declare i32 @pthread_setspecific(i32, ptr)
declare i32 @usleep(i32)
declare ptr @PyBytes_AsString(ptr)
declare i64 @PyBytes_Size(ptr)
declare void @PyErr_Clear()
declare i32 @PyErr_ExceptionMatches(ptr)
declare void @PyErr_Fetch(ptr, ptr, ptr)
declare void @PyErr_NormalizeException(ptr, ptr, ptr)
declare void @PyErr_Restore(ptr, ptr, ptr)
declare i32 @PyException_SetTraceback(ptr, ptr)
declare i32 @PyGILState_Ensure()
declare ptr @PyGILState_GetThisThreadState()
declare void @PyGILState_Release(i32)
declare ptr @PyObject_CallFunction(ptr, ptr, ...)
declare ptr @PyObject_CallFunctionObjArgs(ptr, ...)
declare ptr @PyObject_CallMethod(ptr, ptr, ptr, ...)
declare ptr @PyObject_CallObject(ptr, ptr)
declare ptr @PyObject_Type(ptr)
declare i64 @PyThread_get_thread_ident()
declare ptr @PyTuple_GetItem(ptr, i64)
declare ptr @PyTuple_New(i64)
declare i32 @PyTuple_SetItem(ptr, i64, ptr)
declare i32 @Py_AddPendingCall(ptr, ptr)
declare void @Py_DecRef(ptr)
declare void @Py_IncRef(ptr)
declare i32 @Py_IsInitialized()

define internal ptr @at(ptr %record, i64 %word) alwaysinline {
  %at = getelementptr i64, ptr %record, i64 %word
  ret ptr %at
}

define internal ptr @pointer(ptr %record, i64 %word) alwaysinline {
  %at = call ptr @at(ptr %record, i64 %word)
  %value = load ptr, ptr %at
  ret ptr %value
}

define internal i64 @number(ptr %record, i64 %word) alwaysinline {
  %at = call ptr @at(ptr %record, i64 %word)
  %value = load i64, ptr %at
  ret i64 %value
}

define internal void @set(ptr %record, i64 %word, ptr %value) alwaysinline {
  %at = call ptr @at(ptr %record, i64 %word)
  store ptr %value, ptr %at
  ret void
}

define internal void @add(ptr %record, i64 %word, i64 %amount) alwaysinline {
  %at = call ptr @at(ptr %record, i64 %word)
  %old = load i64, ptr %at
  %new = add i64 %old, %amount
  store i64 %new, ptr %at
  ret void
}

define ptr @hlox_nothing(ptr %arguments) nounwind {
  ret ptr null
}

; Errors

; `text` is a code and then a message.
define internal ptr @error(ptr %text, i64 %size) nounwind noinline {
  %total = add i64 %size, 24
  %error = call ptr @malloc(i64 %total)
  %byte = load i8, ptr %text
  %code = zext i8 %byte to i64
  %length = sub i64 %size, 1
  %1 = insertvalue %Error { ptr @error.methods, i64 0, i64 0, [0 x i8] undef }, i64 %code, 1
  %2 = insertvalue %Error %1, i64 %length, 2
  store %Error %2, ptr %error
  %from = getelementptr i8, ptr %text, i64 1
  %to = call ptr @at(ptr %error, i64 3)
  call void @llvm.memcpy.p0.p0.i64(ptr %to, ptr %from, i64 %length, i1 false)
  ret ptr %error
}

define internal void @error.message(ptr %error, ptr %text.at, ptr %length.at) nounwind {
  %text = call ptr @at(ptr %error, i64 3)
  store ptr %text, ptr %text.at
  %length = call i64 @number(ptr %error, i64 2)
  store i64 %length, ptr %length.at
  ret void
}

define internal i32 @error.code(ptr %error) nounwind {
  %code = call i64 @number(ptr %error, i64 1)
  %short = trunc i64 %code to i32
  ret i32 %short
}

define ptr @Error_Destroy(ptr %arguments) nounwind {
  %error = call ptr @pointer(ptr %arguments, i64 2)
  call void @free(ptr %error)
  ret ptr null
}

define ptr @Error_Message(ptr %arguments) nounwind {
  %error = call ptr @pointer(ptr %arguments, i64 2)
  %text.at = call ptr @at(ptr %arguments, i64 3)
  %length.at = call ptr @at(ptr %arguments, i64 4)
  call void @error.message(ptr %error, ptr %text.at, ptr %length.at)
  ret ptr null
}

define ptr @Error_GetCode(ptr %arguments) nounwind {
  %error = call ptr @pointer(ptr %arguments, i64 2)
  %code = call i32 @error.code(ptr %error)
  %code.at = call ptr @at(ptr %arguments, i64 3)
  store i32 %code, ptr %code.at
  ret ptr null
}

; The way to Python

; Python ends a daemon thread that wants the GIL during shutdown with `pthread_exit`, and jaxlib's C++
; crashes when that unwinds it. So a thread that has been here sleeps until the process ends instead,
; as all do from Python 3.14 on. A cleanup routine whose record is not on the stack runs before any unwinding.
define internal void @prepare_for_shutdown() nounwind noinline {
entry:
  %push = load ptr, ptr @hlox_push_cleanup
  %is.possible = icmp ne ptr %push, null
  br i1 %is.possible, label %look, label %done
look:
  %key = load i32, ptr @hlox_cleanup_key
  %known = call ptr @pthread_getspecific(i32 %key)
  %is.new = icmp eq ptr %known, null
  br i1 %is.new, label %install, label %done
install:
  %record = call ptr @malloc(i64 32)
  call i32 @pthread_setspecific(i32 %key, ptr %record)
  call void %push(ptr %record, ptr @sleep_through_shutdown, ptr null)
  br label %done
done:
  ret void
}

define internal void @sleep_through_shutdown(ptr %unused) nounwind {
entry:
  %alive = call i32 @Py_IsInitialized()
  %is.alive = icmp ne i32 %alive, 0
  br i1 %is.alive, label %done, label %sleep
sleep:
  call i32 @pause()
  br label %sleep
done:
  ret void
}

; Runs `body` with the GIL. Once Python is shutting down there is only leaking, or failing, left to do.
define internal ptr @locked(ptr %body, ptr %first, i64 %second, i1 %may.fail) nounwind noinline {
entry:
  call void @prepare_for_shutdown()
  %alive = call i32 @Py_IsInitialized()
  %is.alive = icmp ne i32 %alive, 0
  br i1 %is.alive, label %run, label %closed
run:
  %state = call i32 @PyGILState_Ensure()
  %error = call ptr %body(ptr %first, i64 %second)
  call void @PyGILState_Release(i32 %state)
  ret ptr %error
closed:
  br i1 %may.fail, label %fail, label %leak
fail:
  %refusal = call ptr @error(ptr @text.closed, i64 24)
  ret ptr %refusal
leak:
  ret ptr null
}

; `locked`, for dropping something. jaxlib's own threads do that late, and it joins them during shutdown,
; so none may be left waiting for the GIL by then. Once Python is exiting they leak instead.
define internal void @let_go(ptr %body, ptr %handle) nounwind noinline {
entry:
  %state = call ptr @PyGILState_GetThisThreadState()
  %is.guest = icmp eq ptr %state, null
  br i1 %is.guest, label %arrive, label %own
own:
  call ptr @locked(ptr %body, ptr %handle, i64 0, i1 false)
  ret void
arrive:
  atomicrmw add ptr @hlox_guests, i64 1 seq_cst
  %exiting = load atomic i8, ptr @is.exiting seq_cst, align 1
  %is.open = icmp eq i8 %exiting, 0
  br i1 %is.open, label %visit, label %leave
visit:
  call ptr @locked(ptr %body, ptr %handle, i64 0, i1 false)
  br label %leave
leave:
  atomicrmw sub ptr @hlox_guests, i64 1 seq_cst
  ret void
}

; An exit hook, called without the GIL.
define ptr @hlox_see_guests_out() nounwind {
entry:
  store atomic i8 1, ptr @is.exiting seq_cst, align 1
  br label %look
look:
  %guests = load atomic i64, ptr @hlox_guests seq_cst, align 8
  %are.gone = icmp sle i64 %guests, 0
  br i1 %are.gone, label %done, label %wait
wait:
  call i32 @usleep(i32 100)
  br label %look
done:
  ret ptr null
}

; Takes the exception that is set.
define internal ptr @take_exception() nounwind noinline {
entry:
  %type.at = alloca ptr, i64 3
  %value.at = call ptr @at(ptr %type.at, i64 1)
  %trace.at = call ptr @at(ptr %type.at, i64 2)
  call void @PyErr_Fetch(ptr %type.at, ptr %value.at, ptr %trace.at)
  call void @PyErr_NormalizeException(ptr %type.at, ptr %value.at, ptr %trace.at)
  %type = load ptr, ptr %type.at
  %value = load ptr, ptr %value.at
  %trace = load ptr, ptr %trace.at
  %is.traced = icmp ne ptr %trace, null
  br i1 %is.traced, label %attach, label %done
attach:
  call i32 @PyException_SetTraceback(ptr %value, ptr %trace)
  br label %done
done:
  call void @Py_DecRef(ptr %type)
  call void @Py_DecRef(ptr %trace)
  ret ptr %value
}

; Takes the exception that is set, and gives it as an error.
define internal ptr @caught() nounwind noinline {
entry:
  %exception = call ptr @take_exception()
  %describe = load ptr, ptr @hlox_describe
  %bytes = call ptr (ptr, ...) @PyObject_CallFunctionObjArgs(ptr %describe, ptr %exception, ptr null)
  call void @Py_DecRef(ptr %exception)
  %raised.again = icmp eq ptr %bytes, null
  br i1 %raised.again, label %interrupted, label %described
interrupted:
  call void @PyErr_Clear()
  %plain = call ptr @error(ptr @text.interrupted, i64 21)
  ret ptr %plain
described:
  %text = call ptr @PyBytes_AsString(ptr %bytes)
  %size = call i64 @PyBytes_Size(ptr %bytes)
  %error = call ptr @error(ptr %text, i64 %size)
  call void @Py_DecRef(ptr %bytes)
  ret ptr %error
}

; An error would reach the user as one of JAX's exceptions, and miss an `except KeyboardInterrupt`. So
; an interruption (that, or `SystemExit`, on the main thread) is held back, the call succeeds if it
; can, and Python raises the exception again as soon as it is back in bytecode.
define internal i1 @is_interrupted() nounwind noinline {
  %class = load ptr, ptr @PyExc_Exception
  %ordinary = call i32 @PyErr_ExceptionMatches(ptr %class)
  %is.special = icmp eq i32 %ordinary, 0
  %self = call i64 @PyThread_get_thread_ident()
  %main = load i64, ptr @hlox_main_thread
  %is.main = icmp eq i64 %self, %main
  %both = and i1 %is.special, %is.main
  ret i1 %both
}

define internal i32 @raise(ptr %exception) nounwind {
  %type = call ptr @PyObject_Type(ptr %exception)
  call void @PyErr_Restore(ptr %type, ptr %exception, ptr null)
  ret i32 -1
}

define internal ptr @call_handler(ptr %arguments, i64 %function) alwaysinline {
  %dispatch = load ptr, ptr @hlox_dispatch
  %none = call ptr (ptr, ptr, ...) @PyObject_CallFunction(
      ptr %dispatch, ptr @format.dispatch, i64 %function, ptr %arguments)
  call void @Py_DecRef(ptr %none)
  ret ptr %none
}

; An interrupted handler starts again, unless it is the one that takes long.
define internal ptr @dispatch(ptr %arguments, i64 %function) nounwind {
entry:
  %is.long = icmp eq i64 %function, $Client_Compile
  br label %try
try:
  %held = phi ptr [null, %entry], [%interruption, %hold]
  %none = call ptr @call_handler(ptr %arguments, i64 %function)
  %raised = icmp eq ptr %none, null
  br i1 %raised, label %look, label %finish
look:
  %is.interrupted = call i1 @is_interrupted()
  br i1 %is.interrupted, label %hold, label %fail
hold:
  %interruption = call ptr @take_exception()
  call void @Py_DecRef(ptr %held)
  br i1 %is.long, label %give.up, label %try
give.up:
  %cancelled = call ptr @error(ptr @text.interrupted, i64 21)
  br label %finish
fail:
  %failure = call ptr @caught()
  br label %finish
finish:
  %error = phi ptr [null, %try], [%cancelled, %give.up], [%failure, %fail]
  %due = phi ptr [%held, %try], [%interruption, %give.up], [%held, %fail]
  %is.due = icmp ne ptr %due, null
  br i1 %is.due, label %defer, label %done
defer:
  call i32 @Py_AddPendingCall(ptr @raise, ptr %due)
  br label %done
done:
  ret ptr %error
}

define internal ptr @python(ptr %arguments, i64 %function) nounwind noinline {
  %error = call ptr @locked(ptr @dispatch, ptr %arguments, i64 %function, i1 true)
  ret ptr %error
}

; Copies the answer that the handle has ready, or else asks Python.
define internal ptr @answer(ptr %arguments, i64 %function) nounwind noinline {
entry:
  %handle = call ptr @pointer(ptr %arguments, i64 2)
  %answers = call ptr @pointer(ptr %handle, i64 1)
  %answer = call ptr @pointer(ptr %answers, i64 %function)
  %is.missing = icmp eq ptr %answer, null
  br i1 %is.missing, label %ask, label %copy
ask:
  %error = call ptr @python(ptr %arguments, i64 %function)
  ret ptr %error
copy:
  %size = load i64, ptr %answer
  %from = call ptr @at(ptr %answer, i64 1)
  %to = call ptr @at(ptr %arguments, i64 3)
  call void @llvm.memcpy.p0.p0.i64(ptr %to, ptr %from, i64 %size, i1 false)
  ret ptr null
}

; Events and memories

define ptr @Event_IsReady(ptr %arguments) nounwind {
  %ready.at = call ptr @at(ptr %arguments, i64 3)
  store i8 1, ptr %ready.at
  ret ptr null
}

define ptr @Event_OnReady(ptr %arguments) nounwind {
  %callback = call ptr @pointer(ptr %arguments, i64 3)
  %argument = call ptr @pointer(ptr %arguments, i64 4)
  %error = call ptr @Event_Error(ptr %arguments)
  call void %callback(ptr %error, ptr %argument)
  ret ptr null
}

define internal ptr @memory.get(ptr %memory, ptr %key) nounwind {
entry:
  %first = call ptr @pointer(ptr %memory, i64 2)
  br label %check
check:
  %note = phi ptr [%first, %entry], [%next, %look]
  %is.end = icmp eq ptr %note, null
  br i1 %is.end, label %missing, label %look
look:
  %fields = load %Note, ptr %note
  %next = extractvalue %Note %fields, 0
  %own = extractvalue %Note %fields, 1
  %matches = icmp eq ptr %own, %key
  br i1 %matches, label %found, label %check
found:
  %value = extractvalue %Note %fields, 2
  ret ptr %value
missing:
  ret ptr null
}

; A memory lasts as long as the process, so the value's destructor is never due.
define internal void @memory.set(ptr %memory, ptr %key, ptr %value, ptr %destructor) nounwind {
  %note = call ptr @malloc(i64 24)
  %first = call ptr @pointer(ptr %memory, i64 2)
  call void @set(ptr %note, i64 0, ptr %first)
  call void @set(ptr %note, i64 1, ptr %key)
  call void @set(ptr %note, i64 2, ptr %value)
  call void @set(ptr %memory, i64 2, ptr %note)
  ret void
}
