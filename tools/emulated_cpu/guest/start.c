// Prints the features that the guest's CPU has and whose registers are enabled, and then becomes its arguments.
#include <sched.h>
#include <stdio.h>
#include <unistd.h>

#define PRINT_IF_SUPPORTED(name) printf("%s", __builtin_cpu_supports(name) ? " " name : "")

int main(int argc, char** argv) {
  printf("guest: features");
  PRINT_IF_SUPPORTED("avx512f");
  PRINT_IF_SUPPORTED("avx512vnni");
  PRINT_IF_SUPPORTED("avxvnni");
  PRINT_IF_SUPPORTED("avx512bf16");
  PRINT_IF_SUPPORTED("avx512fp16");
  PRINT_IF_SUPPORTED("amx-tile");
  PRINT_IF_SUPPORTED("amx-int8");
  PRINT_IF_SUPPORTED("amx-bf16");
  printf("\n");
  fflush(stdout);

  // The kernel does not save tiles when it switches threads. Under this policy a thread keeps the core until it waits.
  const struct sched_param lowest = {.sched_priority = 1};
  if (argc > 1 && sched_setscheduler(0, SCHED_FIFO, &lowest) == 0) execv(argv[1], argv + 1);
  perror("guest: cannot start the program");
  return 127;
}
