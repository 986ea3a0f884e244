#include "data/read/arrow/arrow_library.h"

namespace shardtune::data {

const ArrowReaders shardtune_arrow_readers = {open_parquet, open_arrow};

}  // namespace shardtune::data
