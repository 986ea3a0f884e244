#include "comm/hand_over.h"

namespace shardtune::comm {

std::atomic<int>& HandOver::count() {
  static std::atomic<int> under_way = 0;
  return under_way;
}

}  // namespace shardtune::comm
