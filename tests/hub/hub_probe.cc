// hub_probe NAME REVISION [settings] [weights]
// Fetches those parts and prints the folder and the commit. Exits with 2 for bad input, 3 if the Hub cannot be
// reached and 1 for any other failure.
#include <span>
#include <string_view>

#include "hub/hub.h"

namespace {

int report(const std::exception& error, int status) {
  std::fprintf(stderr, "error: %s\n", error.what());
  return status;
}

}  // namespace

int main(int argc, char** argv) {
  using namespace shardtune;
  try {
    expect(argc >= 3, "a name and a revision");
    const hub::ModelSource source(argv[1], argv[2]);
    for (const std::string_view part : std::span(argv, argc).subspan(3)) {
      part == "settings" ? source.fetch_settings() : source.fetch_weights();
    }
    fmt::print("{}\n{}\n", source.folder().string(), source.commit());
    return 0;
  } catch (const InputError& error) {
    return report(error, 2);
  } catch (const hub::Unreachable& error) {
    return report(error, 3);
  } catch (const std::exception& error) {
    return report(error, 1);
  }
}
