#pragma once

#include <functional>

#include "comm/group.h"
#include "comm/meeting.h"
#include "launch/launch.h"
#include "recipe/recipe.h"

// On what terms a launch's ranks meet, and what those that were started apart check together before step 1.
namespace shardtune::launch {

// Whom they, and their launchers, admit. Throws InputError.
comm::Credentials credentials_of(const Launch& launch);

// How long one that knows of a mistake waits to tell those that have not come yet.
comm::Duration patience_after_refusal(const comm::Rendezvous& rendezvous);

// Both of those, and how long they wait for each other. Called before they are forked. Throws InputError.
comm::MeetingOptions meeting_options(const Launch& launch);

// Runs a `check` of this process's input. If that throws, ranks that were started apart are told before the error is
// thrown on, so that they do not wait.
void check_before_meeting(const Launch& launch, const std::function<void()>& check);

// Every rank calls it, with a `check` of its own. If any rank's throws InputError, all throw that of the lowest such
// rank.
void check_together(comm::Group& group, const std::function<void()>& check);

// Checks in that way that all ranks were given the same recipe, but for the places of their inputs and their offload.
void check_same_recipe(comm::Group& group, const recipe::Recipe& recipe);

}  // namespace shardtune::launch
