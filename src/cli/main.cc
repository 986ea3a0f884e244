#include "cli/command_line.h"

int main(int argc, char** argv) { return shardtune::cli::run(argc, argv); }
