shardtune_layer(report USES run LINKS absl::strings reproc++)

set(script ${CMAKE_CURRENT_LIST_DIR}/wandb_client.py)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${script})
file(READ ${script} script_text)
file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/generated/wandb_client.cc @ONLY CONTENT [[
#include "report/wandb.h"

const std::string_view shardtune::report::kWandbClient = R"python(@script_text@)python";
]])
target_sources(shardtune_report PRIVATE ${PROJECT_BINARY_DIR}/generated/wandb_client.cc)
