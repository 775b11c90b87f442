#include "survive/keeper/ownership.hpp"

#include <gtest/gtest.h>

namespace shoal::survival {
namespace {

using enum Ownership::Verdict;

TEST(Ownership, OnlyALaterAttemptOfTheSameJobIsARestart) {
  Ownership ownership;
  EXPECT_EQ(ownership.admit({"job", "a", 0, 0}), First);
  EXPECT_EQ(ownership.admit({"job", "b", 1, 0}), First);
  EXPECT_EQ(ownership.admit({"job", "c", 0, 1}), Restart);
  EXPECT_EQ(ownership.admit({"job", "d", 0, 0}), OtherJob);
  EXPECT_EQ(ownership.admit({"other", "e", 0, 1}), OtherJob);
}

TEST(Ownership, AChangeOfHostsRestartsAJobThatWasAtWork) {
  Ownership ownership;
  ownership.admit({"job", "a", 0, 0});
  ownership.note_interruption();
  EXPECT_EQ(ownership.admit({"job", "b", 0, 0}), Restart);
  EXPECT_EQ(ownership.admit({"job", "c", 0, 0}), OtherJob);
}

TEST(Ownership, AScriptThatRepeatsACommandGetsNoStateBack) {
  Ownership ownership;
  ownership.admit({"job", "script", 0, 0});
  ownership.note_interruption();
  EXPECT_EQ(ownership.admit({"job", "script", 0, 0}), OtherJob);
  // The restarted script begins with the first of the two, and the state is the second's.
  EXPECT_EQ(ownership.admit({"job", "restarted script", 0, 1}), OtherJob);
}

}  // namespace
}  // namespace shoal::survival
