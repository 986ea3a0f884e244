#pragma once

#include <CLI/CLI.hpp>
#include <string>
#include <vector>

#include "base/error.h"
#include "comm/address.h"

namespace shardtune::cli {

// --bind and --allow-host, of `studio` and `serve`. `bind` holds its default, and both must live as long as `verb`.
inline void add_address_flags(CLI::App& verb, comm::Address& bind, std::vector<std::string>& host_names) {
  const auto set_address = [&bind, usual = bind.text()](const std::string& text) {
    const std::optional<comm::Address> address = comm::Address::parse(text);
    if (!address) throw InputError("--bind is '{}', but must be HOST:PORT, as in {}", text, usual);
    bind = *address;
  };
  verb.add_option_function<std::string>("--bind", set_address,
                                        fmt::format("Where to listen ({}). Port 0 is any that is free", bind.text()))
      ->type_name("HOST:PORT");
  verb.add_option("--allow-host", host_names, "Another name that clients may use, such as a proxy's")
      ->type_name("NAME");
}

}  // namespace shardtune::cli
