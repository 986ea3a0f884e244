# The engine.
shardtune_layer(base LINKS Threads::Threads)

if(SHARDTUNE_ENGINE_ONLY)
  return()
endif()

shardtune_layer(hub USES base LINKS CURL::libcurl OpenSSL::Crypto)
shardtune_layer(text USES base LINKS ${ONIGURUMA_LIBRARY} utf8proc::utf8proc)
shardtune_layer(data USES base text LINKS Arrow::arrow_shared)
shardtune_layer(recipe USES base data LINKS yaml-cpp::yaml-cpp)
