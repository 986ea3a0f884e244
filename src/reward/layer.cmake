shardtune_layer(reward USES data comm LINKS absl::strings ${ONIGURUMA_LIBRARY})

set(script ${PROJECT_SOURCE_DIR}/python/shardtune/_reward_calls.py)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${script})
file(READ ${script} script_text)
file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/generated/function_server.cc @ONLY CONTENT [[
#include "reward/source.h"

const std::string_view shardtune::reward::kFunctionServer = R"python(@script_text@)python";
]])
target_sources(shardtune_reward PRIVATE ${PROJECT_BINARY_DIR}/generated/function_server.cc)
