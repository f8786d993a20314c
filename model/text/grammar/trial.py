"""A script that compiles the grammar on stdin, to see whether that ends, and prints its error if it has one.

llguidance recurses along `$ref` chains until the stack overflows, and some large schemas take it minutes. Neither can
be caught or stopped inside a process, so each new schema is tried in this one first.
"""

import resource
import sys
import threading

import llguidance

CPU_SECONDS = 2
MEMORY_BYTES = 512 << 20
STACK_BYTES = 2 << 20  # a quarter of what the server's threads have


def compile_grammar() -> None:
    matcher = llguidance.LLMatcher(llguidance.LLTokenizer("byte"), sys.stdin.read(), log_level=0)
    sys.stdout.buffer.write(matcher.get_error().encode())
    matcher.compute_logit_bias()


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    threading.stack_size(STACK_BYTES)
    threading.Thread(target=compile_grammar).start()
