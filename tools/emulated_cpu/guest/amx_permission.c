// Preloaded in the guest, whose kernel does not know that AMX is on. Answers requests for it as one that knows would.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <sys/syscall.h>

enum { kGetSupported = 0x1021, kGetPermitted = 0x1022, kRequest = 0x1023, kTileData = 18 };

long syscall(long number, long a, long b, long c, long d, long e, long f) {
  static int permitted;
  if (number == SYS_arch_prctl && a == kRequest && b == kTileData) {
    permitted = 1;
    return 0;
  }
  if (number == SYS_arch_prctl && (a == kGetSupported || a == kGetPermitted)) {
    unsigned enabled;
    asm("xgetbv" : "=a"(enabled) : "c"(0) : "edx");
    *(unsigned long*)b = a == kGetSupported || permitted ? enabled : enabled & ~(1U << kTileData);
    return 0;
  }
  static long (*real)(long, ...);
  if (!real) real = dlsym(RTLD_NEXT, "syscall");
  return real(number, a, b, c, d, e, f);
}
