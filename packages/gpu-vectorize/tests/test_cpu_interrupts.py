"""Ctrl-C stops a kernel or a compile, and leaves everything usable."""

from child_processes import output_of

KERNELS = '''
import signal, threading

def interrupt_soon():
    threading.Timer(0.05, signal.raise_signal, [signal.SIGINT]).start()

collatz = from_source("""
def f(n):
    k = 0
    while n != 1:
        n = n // 2 if n % 2 == 0 else 3 * n + 1
        k += 1
    return k
""")
count = from_source("lambda n: sum(i ^ j for i in range(n) for j in range(n))")
pairs = from_source("lambda x: sum((x * y).sum() for y in x)", signature="(n)->()")
steps = from_source("""
def f(start, count):
    a = start.copy()
    for _ in range(count):
        for i in range(len(a)): a[i] += 1
    return a[0]
""", signature="(n),()->()")
shared = lambda count: steps(ones, count)
ones = np.ones(200_000, int)
last_is_zero = np.append(ones[1:], 0)
huge = np.broadcast_to(1.0, (1 << 40,))
set_num_threads(3)
signal.signal(signal.SIGINT, signal.default_int_handler)
for function, harmless, endless in [
    (collatz, 27, 0),
    (collatz, ones, ones * 0),
    (collatz, ones, last_is_zero),  # only another thread's share never ends
    (count, 3, 1 << 40),
    (shared, 3, 1 << 40),
    (pairs, huge[:3], huge),
]:
    before = function(harmless)
    try:
        interrupt_soon()
        function(endless)
    except KeyboardInterrupt:
        print(np.array_equal(function(harmless), before))

# A handler that does not raise runs in the middle of the kernel, which then goes on.
flag = np.ones(1000)  # too long a table to be held in registers
wait = from_source("def f(x, t):\\n while t[x]: pass\\n return 7", excluded="t")
wait(0, flag * 0)
signal.signal(signal.SIGINT, lambda *_: flag.fill(0))
interrupt_soon()
print(wait(0, flag))
'''

COMPILES = """
import gc, signal, sys, threading
signal.signal(signal.SIGINT, signal.default_int_handler)
x = np.ones(9)
from_source("lambda x: x")(x)

def interrupt_at(moment, calls):
    def hook(frame, event, _):
        if event == "call" and "binding" in frame.f_code.co_filename:
            calls.append(threading.current_thread())
            if len(calls) == moment:
                signal.raise_signal(signal.SIGINT)
    threading.setprofile(hook), sys.setprofile(hook)

for moment in range(1, 200, 23):
    f, calls = from_source(f"lambda x: x * {moment}"), []
    try:
        interrupt_at(moment, calls)
        f(x)
        print("lost")
    except KeyboardInterrupt:
        assert threading.main_thread() not in calls
    threading.setprofile(None), sys.setprofile(None), gc.collect()
    other = threading.Thread(target=lambda: print(f(x)[0] == moment))
    other.start(), other.join()
"""


def test_ctrl_c_stops_a_kernel_on_any_thread():
    assert output_of(KERNELS) == [*["True"] * 6, "7"]


def test_ctrl_c_at_any_point_in_llvm():
    assert output_of(COMPILES) == ["True"] * 9
