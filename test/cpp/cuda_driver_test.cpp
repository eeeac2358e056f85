#include "cuda_driver.h"

#include <gmock/gmock.h>

namespace tbe::test {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::ThrowsMessage;

TEST(CudaDriver, MayBeOlderThanTheToolkitWithinAMajorVersion) {
  EXPECT_NO_THROW(require_driver(12010, 12090));
  EXPECT_NO_THROW(require_driver(13000, 12090));
  EXPECT_NO_THROW(require_driver(13000, 13020));
}

TEST(CudaDriver, IsRefusedWithTheReleaseThatIsNeeded) {
  const auto names = [](const char* needed, const char* found) {
    return ThrowsMessage<std::runtime_error>(AllOf(HasSubstr(needed), HasSubstr(found)));
  };
  EXPECT_THAT([] { require_driver(12000, 12090); }, names("R530", "is for CUDA 12.0"));
  EXPECT_THAT([] { require_driver(12080, 13000); }, names("R580", "is for CUDA 12.8"));
  EXPECT_THAT([] { require_driver(0, 12090); }, names("R530", "no driver"));
}

}  // namespace
}  // namespace tbe::test
