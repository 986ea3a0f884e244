#include "recipe/key_tables.h"

namespace shardtune::recipe {

std::vector<Key> report_keys() { return {}; }

}  // namespace shardtune::recipe
