shardtune_layer(serve USES infer LINKS absl::strings ALONE "/http_server")
target_include_directories(shardtune_serve SYSTEM PRIVATE ${HTTPLIB_INCLUDE_DIR})
