// A module for the guest's kernel. Linux turns AMX on only with XFD, which Bochs lacks, so this does it instead.
#include <linux/module.h>

static int enable_amx(void) {
  const u32 tile_config_and_data = 3 << 17;
  u32 low, high;
  asm volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  asm volatile("xsetbv" : : "a"(low | tile_config_and_data), "d"(high), "c"(0));
  return 0;
}

struct module __this_module __section(".gnu.linkonce.this_module") = {.name = KBUILD_MODNAME, .init = enable_amx};
MODULE_INFO(name, KBUILD_MODNAME);
