#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>

namespace shardtune {

namespace fs = std::filesystem;

// An open file whose errors name its path and the cause. A file that cannot be opened for reading is an InputError;
// every other failure is a RunError.
class File {
 public:
  enum class Mode {
    kRead,
    kCreate,  // Empties the file if it exists.
    kUpdate,  // Keeps what is there, and creates the file if need be.
  };

  File(fs::path path, Mode mode);

  // A new file in `folder` that vanishes when it is closed. Messages call it by its `purpose`.
  static File create_unnamed(const fs::path& folder, std::string_view purpose);

  File(File&& other) noexcept;
  File& operator=(File&& other) noexcept;
  ~File();

  const fs::path& path() const { return path_; }
  int descriptor() const { return descriptor_; }
  int64_t size() const;

  // Both move all of `bytes` or throw, and may be called from several threads.
  void read_at(int64_t offset, std::span<std::byte> bytes) const;
  void write_at(int64_t offset, std::span<const std::byte> bytes) const;

  void append(std::string_view text) const;
  void resize(int64_t bytes) const;
  void reserve(int64_t offset, int64_t bytes) const;  // Takes the space, which reads as zeros.
  void sync() const;

  // An exclusive lock that lasts until the file is closed or the process ends.
  bool try_lock() const;

 private:
  [[noreturn]] void fail(std::string_view action) const;

  fs::path path_;
  int descriptor_ = -1;
};

// Reads pipes too.
std::string read_file(const fs::path& path);

// Readers see the old contents or the new, even after a crash.
void write_file_atomically(const fs::path& path, std::string_view contents);

// Like fs::create_directories, but fails with an InputError that names the folder.
void create_folder(const fs::path& folder);

// Renames the finished folder `staged` to `destination`, which must not exist, once its files are on disk.
void publish_folder(const fs::path& staged, const fs::path& destination);

}  // namespace shardtune
