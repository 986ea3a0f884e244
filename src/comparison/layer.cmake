shardtune_layer(comparison USES infer LINKS absl::strings)

set(style ${CMAKE_CURRENT_LIST_DIR}/report.css)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${style})
file(READ ${style} style_text)
file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/generated/report_style.cc @ONLY CONTENT [[
#include "comparison/html.h"

const std::string_view shardtune::comparison::kReportStyle = R"css(@style_text@)css";
]])
target_sources(shardtune_comparison PRIVATE ${PROJECT_BINARY_DIR}/generated/report_style.cc)
