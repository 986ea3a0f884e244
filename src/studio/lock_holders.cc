#include "studio/lock_holders.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/file.h>
#include <unistd.h>

#include <charconv>
#include <set>

namespace shardtune::studio {
namespace {

// Empty if the process has ended.
std::string about(pid_t id, const char* name) {
  try {
    return read_file(fmt::format("/proc/{}/{}", id, name));
  } catch (const std::runtime_error&) {
    return "";
  }
}

pid_t id_at(const std::string& text, size_t start) {
  pid_t id = 0;
  std::from_chars(text.data() + start, text.data() + text.size(), id);
  return id;
}

pid_t parent_of(pid_t id) {
  constexpr std::string_view kField = "\nPPid:\t";
  const std::string status = about(id, "status");
  const size_t at = status.find(kField);
  return at == std::string::npos ? 0 : id_at(status, at + kField.size());
}

bool has_open(const fs::path& process, const fs::path& real_path) {
  std::error_code unreadable;
  // By name, since to ask for each file's identity could wait on a file system that is gone.
  for (fs::directory_iterator entry(process / "fd", unreadable); entry != fs::directory_iterator();
       entry.increment(unreadable)) {
    if (fs::read_symlink(entry->path(), unreadable) == real_path) return true;
  }
  return false;
}

}  // namespace

bool is_locked(const fs::path& file) {
  const int descriptor = open(file.c_str(), O_RDONLY | O_CLOEXEC);
  if (descriptor < 0) return false;
  const bool locked = flock(descriptor, LOCK_SH | LOCK_NB) != 0 && errno == EWOULDBLOCK;
  // Another thread may have forked meanwhile, so closing need not release it.
  flock(descriptor, LOCK_UN);
  close(descriptor);
  return locked;
}

std::vector<pid_t> first_holders(const fs::path& file) {
  if (!is_locked(file)) return {};
  const fs::path real_path = fs::weakly_canonical(file);
  std::set<pid_t> holders;
  for (const fs::directory_entry& process : fs::directory_iterator("/proc")) {
    const pid_t id = id_at(process.path().filename(), 0);
    if (id > 0 && id != getpid() && has_open(process, real_path)) holders.insert(id);
  }
  std::vector<pid_t> first;
  for (const pid_t id : holders) {
    if (!holders.contains(parent_of(id))) first.push_back(id);
  }
  return first;
}

pid_t command_of(pid_t id) {
  const std::string command = about(id, "cmdline");
  // With another command line, it is the child of a program that called the library.
  const size_t start = command.find('\0') + 1;
  const std::string verb = command.substr(start, command.find('\0', start) - start);
  if (verb != "train" && verb != "run") return id;
  for (pid_t parent = parent_of(id); parent > 0 && about(parent, "cmdline") == command; parent = parent_of(id)) {
    id = parent;
  }
  return id;
}

}  // namespace shardtune::studio
