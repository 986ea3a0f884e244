#pragma once

#include "studio/charts.h"
#include "studio/chat_sessions.h"
#include "studio/http.h"
#include "studio/options.h"
#include "studio/program.h"
#include "studio/reports.h"
#include "studio/runs.h"
#include "studio/workspace.h"

// docs/studio-api.md describes each route.
namespace shardtune::studio {

// What the routes work with.
struct Services {
  explicit Services(const Options& given)
      : options(given),
        workspace(given),
        runs(workspace, program),
        reports(runs, workspace, program),
        sessions(program) {}

  // The models that chat and reports hold make room for a run.
  void make_room() {
    sessions.dismiss_idle({});
    reports.make_way();
  }
  void advance_queue() {
    runs.advance_queue([this] { make_room(); });
    reports.advance();
  }

  const Options options;
  Program program;  // Before the workspace, since variables may name files relative to the old working directory.
  const Workspace workspace;
  Runs runs;
  Reports reports;
  Charts charts;
  ChatSessions sessions;
  bool needs_token = false;
};

// The JSON object that a verb printed, with what else it said.
Response with_messages(const Program::Outcome& outcome);

void add_page_routes(Server& server);
void add_about_routes(Server& server, Services& services);
void add_data_routes(Server& server, Services& services);
void add_model_routes(Server& server, Services& services);
void add_recipe_routes(Server& server, Services& services);
void add_run_routes(Server& server, Services& services);
void add_result_routes(Server& server, Services& services);
void add_report_routes(Server& server, Services& services);
void add_chat_routes(Server& server, Services& services);

}  // namespace shardtune::studio
